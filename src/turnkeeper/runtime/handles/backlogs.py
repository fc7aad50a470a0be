"""Waiting for the next delivery, or the next notice of a wait."""

import math
from typing import TypeVar

import trio

from turnkeeper.runtime.services.events import Event
from turnkeeper.runtime.services.shared import Services
from turnkeeper.storage.sql.backlogs import BacklogReader

T = TypeVar("T")

POLL_SECONDS = 5


async def next_item(
    services: Services, reader: BacklogReader[T], news: type[Event], *, polls: bool
) -> T:
    """Take the reader's next item, and wait for one if need be.

    Args:
        news: The kind of event after which there may be an item.
        polls: Whether an item can also come without such an event.
    """
    await trio.lowlevel.checkpoint()
    woken = trio.Event()

    def wake(event: Event) -> None:
        woken.set()

    with services.events.listen(wake, news):
        while (item := await reader.take()) is None:
            with trio.move_on_after(POLL_SECONDS if polls else math.inf):
                await woken.wait()
            woken = trio.Event()
    return item
