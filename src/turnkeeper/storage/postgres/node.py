"""This runtime's part in the cluster: the sessions that it owns, and its writes to any."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from turnkeeper.errors import TurnkeeperError, UnavailableError, WritesRefusedError
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.batches import Batcher
from turnkeeper.storage.ownership import Standing
from turnkeeper.storage.postgres.claims import Seat
from turnkeeper.storage.postgres.database import Database, UncertainCommitError
from turnkeeper.storage.postgres.lease import Lease
from turnkeeper.storage.postgres.peers import Peers
from turnkeeper.storage.postgres.rows import RowCache
from turnkeeper.storage.postgres.writes import Result, Step, take_steps
from turnkeeper.storage.sql.connection import for_each_row


class Node:
    """See `Ownership`."""

    def __init__(self, database: Database, rows: RowCache) -> None:
        self._database, self._rows = database, rows
        self.lease = Lease(database, self._lapsed)
        self.peers = Peers(database, self.lease)
        self.batcher = Batcher(self._take_steps)
        self._seats: dict[str, Seat] = {}
        self._unsettled: set[str] = set()
        """Sessions that may be ours with no actor knowing it, or that may be ours no longer."""
        self._claims = True
        self._on_news: Callable[[str], None] = lambda key: None

    @property
    def has_peers(self) -> bool:
        return self.lease.peers > 0

    @property
    def is_reachable(self) -> bool:
        return self.lease.is_fresh

    def owns(self, key: str) -> bool:
        return key in self._seats and self._seats[key].owned

    def is_behind(self, key: str) -> bool:
        return key in self._seats and self._seats[key].behind

    def transcript_version(self, key: str) -> int:
        return self._seat(key).belief.transcript_version

    def own_row(self, key: str) -> bytes | None:
        seat = self._seats.get(key)
        has_looked = seat and seat.belief.transcript_version >= 0
        return seat.belief.row if seat and has_looked else self._rows.data(key)

    async def enter(self, key: str) -> Standing | None:
        seat = self._seat(key)
        was_owner, was_behind, seat.behind = seat.owned, seat.behind, False
        try:
            result = await self.take(Step(key=key, entering=True, sync=False))
        except TurnkeeperError:
            seat.behind |= was_behind
            raise
        self._unsettled.discard(key)
        if result.missed_runs or result.claimed or was_owner != result.is_mine:
            runs = result.runs if result.missed_runs else None
            return Standing(runs, result.claimed, result.inherited)
        return None

    async def leave(self, key: str, *, with_runs: bool = False) -> None:
        await self.take(Step(key=key, leaves="anyhow" if with_runs else "if idle", sync=False))

    def forget(self, key: str) -> None:
        if self.owns(key):
            self._unsettled.add(key)
        self._seats.pop(key, None)

    def stop_claiming(self) -> None:
        self._claims = False

    async def at_work_elsewhere(self, keys: Collection[str]) -> Sequence[str]:
        asked = [(key,) for key in keys if self.has_peers and not self.owns(key)]
        if not asked:
            return ()
        statement = """SELECT DISTINCT session_key FROM runs
        WHERE expires_at IS NULL AND session_key IN ({})"""
        found = await self._database.run(lambda sql: for_each_row(sql, statement, asked))
        return [key for (key,) in found]

    async def unowned(self) -> Sequence[str]:
        return (await self.peers.at_work())[0]

    def broadcast(self, message: Callable[[], bytes]) -> None:
        self.peers.broadcast(message)

    async def serve(
        self, on_news: Callable[[str], None], on_broadcast: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._on_news = on_news
        await self.peers.serve(self, on_broadcast)

    async def take(self, step: Step) -> Result:
        """Commit a step, with whatever other sessions have ready."""
        key, seat = step.key, self._seat(step.key)
        step.belief = seat.belief
        step.may_claim, step.may_inherit = self._claims, self.lease.may_inherit
        try:
            if self.lease.trouble:  # Every caller need not wait to find that out.
                raise WritesRefusedError(self.lease.trouble)
            result: Result = await self.batcher.submit(step)
        except UncertainCommitError:
            self._seats[key] = seat = Seat()  # Whatever happened, start again from the database.
            seat.behind = True
            self._unsettled.add(key)
            raise
        except TurnkeeperError:
            if step.leaves:
                self._unsettled.add(key)
            raise
        if step.patch or result.missed_row:
            self._rows.put(key, agent_of(key), result.row_version, result.row)
        if step.entering:
            seat.entered(result)
        else:
            seat.stepped(step, result)
        if result.error:
            raise result.error
        return result

    # See `Hearer`.

    def notified(self, key: str, news: str) -> None:
        seat = self._seats.get(key)
        if news == "unowned":
            if self._claims:
                self._tell(key)
        elif seat and (seat.watching if news == "for watchers" else seat.owned):
            self._tell(key)
        elif seat:
            seat.behind = True  # The answer to a step of ours may still be on its way here.

    def polled(self, unowned: list[str], own: dict[str, int]) -> None:
        missed = [
            key
            for key, runs_version in own.items()
            if self.owns(key) and runs_version > self._seats[key].belief.runs_version
        ]
        for key in {*(unowned if self._claims else ()), *missed, *self._unsettled}:
            self._tell(key)

    def _tell(self, key: str) -> None:
        self._seat(key).behind = True
        self._on_news(key)

    def _lapsed(self) -> None:
        self._rows.doubt()
        self._unsettled.update(key for key, seat in self._seats.items() if seat.owned)

    def _seat(self, key: str) -> Seat:
        return self._seats.get(key) or self._seats.setdefault(key, Seat())

    async def _take_steps(self, steps: list[Step]) -> list[object]:
        job = partial(take_steps, self._database.node_id, steps)
        try:
            sync = any(step.sync for step in steps)
            return [*await self._database.transact(job, urgent=True, sync=sync)]
        except Exception as error:
            if len(steps) == 1 or isinstance(error, UnavailableError):
                return [error] * len(steps)
        # One session's statement is at fault: spare the others.
        half = len(steps) // 2
        return [*await self._take_steps(steps[:half]), *await self._take_steps(steps[half:])]
