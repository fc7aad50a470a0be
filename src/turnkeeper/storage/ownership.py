"""Which runtime does a session's work, where several share one storage.

Any runtime may accept a message or patch a row. Only the session's owner runs turns, writes its
transcript and commits outcomes; it owns the session for as long as there is work.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import msgspec
import trio

from turnkeeper.runs.record import RunRecord


class OwnershipUpdate(msgspec.Struct, frozen=True):
    """What a runtime has to catch up with."""

    runs: Sequence[RunRecord] | None
    """The session's unfinished runs, in order of arrival; `None` if they are as we left them."""
    claimed: bool
    """This runtime has only now become the owner."""
    inherited: bool
    """The owner before it died, or lost touch."""


class Subscription(NamedTuple):
    """Another runtime's wish for the events of a topic."""

    topic: str
    node: str
    since: int
    """By storage's clock."""


class Letter(NamedTuple):
    readers: Sequence[str]
    """The `node` of each runtime that it is for."""
    message: bytes


class Subscriptions(Protocol):
    """The topics of which each runtime wants the others' events.

    A program listens from any thread, so `add` and `remove` may be called from any.
    """

    def add(self, *topics: str) -> None:
        """Subscribe from this moment on, until `remove` has been called as often."""

    def remove(self, *topics: str) -> None: ...

    async def of_others(self, topics: Collection[str]) -> tuple[int, list[Subscription]]:
        """Storage's clock, and the other runtimes' subscriptions to these topics."""


class Correspondent(Protocol):
    """A runtime's side of the exchange of events. Storage calls it, and handles its errors."""

    async def receive(self, messages: Sequence[bytes]) -> None: ...

    async def send_and_wait(self) -> None:
        """Send what is due, and return when more is. It is called again and again."""

    async def send_last(self) -> None:
        """The runtime is leaving."""


class Ownership(Protocol):
    @property
    def subscriptions(self) -> Subscriptions: ...

    @property
    def has_peers(self) -> bool: ...

    @property
    def is_reachable(self) -> bool:
        """Whether a message could be accepted now."""

    def owns(self, key: str) -> bool: ...

    def is_behind(self, key: str) -> bool:
        """Whether `enter` is known to have news."""

    async def enter(self, key: str) -> OwnershipUpdate | None:
        """Bring the row up to date, and own the session if nobody does. `None` if no news.

        If another runtime does, this one is subscribed to the session for the next seconds.
        """

    async def leave(self, key: str, *, with_runs: bool = False) -> None:
        """Stop owning the session; unless a message has come meanwhile and not `with_runs`."""

    def forget(self, key: str) -> None:
        """Keep nothing of the session in memory: its next `enter` starts from scratch."""

    def decline(self, key: str, declined: bool) -> None:
        """Say whether `enter` must leave the session for a runtime that can do its work."""

    def stop_claiming(self) -> None: ...

    async def at_work_elsewhere(self, keys: Collection[str]) -> Sequence[str]:
        """Those of the sessions that have runs, and that this runtime does not own."""

    async def unowned(self) -> Sequence[str]:
        """The sessions that have runs, and no living owner."""

    async def send(self, letters: Sequence[Letter]) -> None:
        """Send mail to other runtimes. It may be lost."""

    async def serve(self, on_news: Callable[[str], None], correspondent: Correspondent) -> None:
        """`on_news` is given each session that is behind, or has work and no owner."""


class _NoSubscriptions:
    def add(self, *topics: str) -> None:
        pass

    def remove(self, *topics: str) -> None:
        pass

    async def of_others(self, topics: Collection[str]) -> tuple[int, list[Subscription]]:
        return 0, []


class SoleOwner:
    """The only runtime of a state directory owns every session, always."""

    has_peers = False
    is_reachable = True
    subscriptions = _NoSubscriptions()

    def __init__(self, refresh: Callable[[str], Awaitable[None]]) -> None:
        self._refresh = refresh

    def owns(self, key: str) -> bool:
        return True

    def is_behind(self, key: str) -> bool:
        return False

    async def enter(self, key: str) -> None:
        await self._refresh(key)

    async def leave(self, key: str, *, with_runs: bool = False) -> None:
        pass

    def forget(self, key: str) -> None:
        pass

    def decline(self, key: str, declined: bool) -> None:
        pass

    def stop_claiming(self) -> None:
        pass

    async def at_work_elsewhere(self, keys: Collection[str]) -> Sequence[str]:
        return ()

    async def unowned(self) -> Sequence[str]:
        return ()

    async def send(self, letters: Sequence[Letter]) -> None:
        pass

    async def serve(self, on_news: Callable[[str], None], correspondent: Correspondent) -> None:
        await trio.sleep_forever()
