"""Waiting for a write lock."""

import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from turnkeeper.errors import SessionBusyError

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.04


async def when_unlocked(
    attempt: Callable[[], Awaitable[T]],
    timeout_ms: int,
    on_busy: Callable[[SessionBusyError], None] = lambda error: None,
) -> T:
    """Repeat `attempt` while the session is busy. At the deadline, its last error is raised."""
    deadline, pause = trio.current_time() + timeout_ms / 1000, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await attempt()
        except SessionBusyError as error:
            on_busy(error)
            if trio.current_time() >= deadline:
                raise
        await trio.sleep_until(min(trio.current_time() + pause * random.uniform(0.5, 1), deadline))
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
