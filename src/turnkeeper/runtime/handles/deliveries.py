"""How a channel adapter reads finished replies."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from turnkeeper.runtime.handles.backlogs import next_item
from turnkeeper.runtime.services.events import RunEnded
from turnkeeper.runtime.services.shared import Services
from turnkeeper.storage.sql.deliveries import Delivery


class Deliveries(AsyncIterator[Delivery]):
    """An endless iterator of finished replies: the unconfirmed ones, oldest first, then new ones.

    `Runtime.deliveries` makes it. Delivery is at least once: what is not confirmed comes again to
    the next reader, for 7 days. Where several nodes have a reader, each reply goes to one of them,
    and a chat's replies stay in order. Another node gets what a reader has not confirmed once that
    reader is dropped, or its node has stopped or died.
    """

    def __init__(
        self,
        services: Services,
        channel: str | None,
        account: str | None,
        before_handing_out: Callable[[Delivery], Awaitable[None]],
    ) -> None:
        self._services, self._before_handing_out = services, before_handing_out
        storage = services.storage
        self._reader = storage.reader_of(storage.deliveries.unconfirmed(channel, account))
        self._fetched: deque[Delivery] = deque()

    async def __anext__(self) -> Delivery:
        if self._fetched:
            delivery = self._fetched.popleft()
        else:  # The scheduler tells of a failed job without a run.
            delivery = await next_item(self._services, self._reader, RunEnded, polls=True)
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

    def _close(self) -> None:
        """Let the other nodes have what is unconfirmed now, and not only once this is dropped."""
        self._reader.close()
