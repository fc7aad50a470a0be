"""Which runtime does a session's work, where several share one storage.

Any runtime may accept a message or patch a row. Only the session's owner runs turns, writes its
transcript and commits outcomes; it owns the session for as long as there is work.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Protocol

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


class Ownership(Protocol):
    @property
    def has_peers(self) -> bool: ...

    @property
    def is_reachable(self) -> bool:
        """Whether a message could be accepted now."""

    def owns(self, key: str) -> bool: ...

    def is_behind(self, key: str) -> bool:
        """Whether `enter` is known to have news."""

    async def enter(self, key: str) -> OwnershipUpdate | None:
        """Bring the row up to date, and own the session if nobody does. `None` if no news."""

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

    def broadcast(self, message: Callable[[], bytes]) -> None:
        """Send the peers what `message` returns, soon. It is a preview: it may be lost."""

    async def serve(
        self, on_news: Callable[[str], None], on_broadcast: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """`on_news` is given each session that is behind, or has work and no owner."""


class SoleOwner:
    """The only runtime of a state directory owns every session, always."""

    has_peers = False
    is_reachable = True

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

    def broadcast(self, message: Callable[[], bytes]) -> None:
        pass

    async def serve(
        self, on_news: Callable[[str], None], on_broadcast: Callable[[bytes], Awaitable[None]]
    ) -> None:
        await trio.sleep_forever()
