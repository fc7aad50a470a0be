"""How a channel adapter reads finished replies."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import trio

from turnkeeper.runtime.services.events import RunEnded
from turnkeeper.runtime.services.shared import Services
from turnkeeper.storage.sql.deliveries import Delivery

POLL_SECONDS = 5


class Deliveries(AsyncIterator[Delivery]):
    """An endless iterator of finished replies: the unconfirmed ones, oldest first, then new ones.

    `Runtime.deliveries` makes it. Delivery is at least once: what is not confirmed comes again to
    the next reader, for 7 days.
    """

    def __init__(
        self,
        services: Services,
        channel: str | None,
        account: str | None,
        before_handing_out: Callable[[Delivery], Awaitable[None]],
    ) -> None:
        self._services, self._before_handing_out = services, before_handing_out
        self._waiting = partial(
            services.storage.deliveries.waiting, channel=channel, account=account
        )
        self._after = 0
        self._fetched: deque[Delivery] = deque()

    async def __anext__(self) -> Delivery:
        await trio.lowlevel.checkpoint()
        while not self._fetched:
            await self._fetch_or_wait()
        delivery = self._fetched.popleft()
        try:
            await self._before_handing_out(delivery)
        except BaseException:
            self._fetched.appendleft(delivery)
            raise
        return delivery

    async def confirm(self, delivery: Delivery | str) -> bool:
        """Record that a reply has reached its chat, so that it is not handed out again.

        Args:
            delivery: The delivery, or its id.

        Returns:
            `False` if it was confirmed already, or is unknown.
        """
        delivery_id = delivery if isinstance(delivery, str) else delivery.id
        return await self._services.storage.deliveries.confirm(delivery_id)

    async def _fetch_or_wait(self) -> None:
        services, ended = self._services, trio.Event()

        with services.events.listen(lambda event: ended.set(), RunEnded):
            for number, delivery in await self._waiting(after=self._after):
                self._after = number
                self._fetched.append(delivery)
            if not self._fetched:
                with trio.move_on_after(POLL_SECONDS):
                    await ended.wait()
