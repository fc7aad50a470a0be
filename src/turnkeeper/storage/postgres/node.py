"""This runtime's part in the cluster: the sessions that it owns, and its writes to any."""

from collections.abc import Awaitable, Callable
from functools import partial

from turnkeeper.errors import StorageError, TurnkeeperError
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.files.batches import Batcher
from turnkeeper.storage.ownership import Standing
from turnkeeper.storage.postgres.database import Database, UncertainCommitError
from turnkeeper.storage.postgres.peers import Peers
from turnkeeper.storage.postgres.rows import RowCache
from turnkeeper.storage.postgres.steps import Result, Step, take_steps


class Seat:
    """What this node believes of one session that has an actor here."""

    def __init__(self) -> None:
        self.epoch = -1
        """Of our latest ownership."""
        self.owned = False
        self.runs_version = -1
        self.behind = False
        self.tenure = object()
        """Stays the same for as long as no other node can have written the transcript."""


class Node:
    """See `Ownership`."""

    def __init__(self, node_id: str, database: Database, rows: RowCache) -> None:
        self.id, self._database, self._rows = node_id, database, rows
        self.peers = Peers(node_id, database)
        self.batcher = Batcher(self._take_steps)
        self._seats: dict[str, Seat] = {}
        self._claims = True

    @property
    def has_peers(self) -> bool:
        return self.peers.count > 0

    @property
    def is_reachable(self) -> bool:
        return self._database.is_reachable and self.peers.lease_is_fresh

    def owns(self, key: str) -> bool:
        return key in self._seats and self._seats[key].owned

    def is_behind(self, key: str) -> bool:
        return key in self._seats and self._seats[key].behind

    def tenure(self, key: str) -> object:
        return self._seat(key).tenure

    async def enter(self, key: str) -> Standing | None:
        seat = self._seat(key)
        was_owner, was_behind, seat.behind = seat.owned, seat.behind, False
        try:
            result = await self.take(Step(key=key, entering=True, claims=self._claims))
        except TurnkeeperError:
            seat.behind |= was_behind
            raise
        seat.runs_version = result.runs_version
        if result.missed_runs or result.claimed or was_owner != result.is_mine:
            runs = result.runs if result.missed_runs else None
            return Standing(runs, result.claimed, result.inherited)
        return None

    async def leave(self, key: str, *, with_runs: bool = False) -> None:
        await self.take(Step(key=key, leaves="anyhow" if with_runs else "if idle"))

    def forget(self, key: str) -> None:
        self._seats.pop(key, None)

    def stop_claiming(self) -> None:
        self._claims = False

    def broadcast(self, message: Callable[[], bytes]) -> None:
        self.peers.broadcast(message)

    async def serve(
        self, on_news: Callable[[str], None], on_broadcast: Callable[[bytes], Awaitable[None]]
    ) -> None:
        def on_session(key: str, unowned: bool, runs_version: int | None) -> None:
            seat = self._seats.get(key)
            if (unowned and self._claims) or (seat and seat.runs_version != runs_version):
                self._seat(key).behind = True
                on_news(key)

        await self.peers.serve(on_session, self.owns, on_broadcast)

    async def take(self, step: Step) -> Result:
        """Commit a step, with whatever other sessions have ready."""
        key, seat = step.key, self._seat(step.key)
        step.epoch, step.runs_version = seat.epoch if seat.owned else None, seat.runs_version
        step.row_version, step.row = self._rows.versions.get(key, 0), self._rows.data(key)
        try:
            result: Result = await self.batcher.submit(step)
        except UncertainCommitError:
            self._seats[key] = seat = Seat()  # Whatever happened, start again from the database.
            seat.behind = True
            raise
        self._rows.put(key, agent_of(key), result.row_version, result.row)
        if result.claimed:
            if result.epoch != seat.epoch + 1:
                seat.tenure = object()
            seat.epoch = result.epoch
        if not step.entering:
            if result.missed_runs or result.error:
                seat.behind = True
            else:
                seat.runs_version = result.runs_version
            if seat.owned and not result.is_mine and not step.leaves:
                seat.runs_version = -1  # So that the actor is told, and stops.
        seat.owned = result.is_mine
        if result.error:
            raise result.error
        return result

    def _seat(self, key: str) -> Seat:
        return self._seats.get(key) or self._seats.setdefault(key, Seat())

    async def _take_steps(self, steps: list[Step]) -> list[object]:
        try:
            return [
                *await self._database.transact(partial(take_steps, self.id, steps), urgent=True)
            ]
        except StorageError as error:  # One session's statement is at fault: spare the others.
            if len(steps) == 1:
                return [error]
        results: list[object] = []
        for step in steps:
            try:
                results += await self._take_steps([step])
            except TurnkeeperError as error:
                results.append(error)
        return results
