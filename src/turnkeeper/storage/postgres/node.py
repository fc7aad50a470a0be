"""This runtime's part in the cluster: the sessions that it owns, and its writes to any session.

- A `SessionClaim` is only what this node last saw. The database decides who owns a session, in the
  transaction of each write (see `writes`).
- After a commit whose result is unknown, the claim is dropped, and the actor reloads the session.
- A session whose ownership is in doubt is in `_unsettled`. Each poll wakes its actor until an
  `enter` succeeds, so a lost notification only delays work.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import trio

from turnkeeper.errors import TurnkeeperError, WritesRefusedError
from turnkeeper.storage.batches import Batcher, in_halves
from turnkeeper.storage.ownership import Correspondent, Letter, OwnershipUpdate
from turnkeeper.storage.postgres.claims import SessionClaim
from turnkeeper.storage.postgres.database import Database, UncertainCommitError
from turnkeeper.storage.postgres.lease import Lease
from turnkeeper.storage.postgres.peers import Peers
from turnkeeper.storage.postgres.row_cache import RowCache
from turnkeeper.storage.postgres.writes import SessionWrite, WriteResult, apply_writes
from turnkeeper.storage.sql.connection import for_each_row
from turnkeeper.storage.sql.usage import Ledger
from turnkeeper.storage.steady_clock import SteadyClock


class ClusterNode:
    """See `Ownership`."""

    def __init__(
        self, database: Database, rows: RowCache, clock: SteadyClock, ledger: Ledger
    ) -> None:
        self._database, self._rows, self._clock, self._ledger = database, rows, clock, ledger
        self.lease = Lease(database, self._lapsed, lambda: self.peers.poll_now())
        self.peers: Peers = Peers(database, self.lease)
        self.subscriptions = self.peers.subscriptions
        self.batcher = Batcher[SessionWrite | None](partial(in_halves, self._commit_batch))
        self._claims: dict[str, SessionClaim] = {}
        self._unsettled: set[str] = set()
        """Sessions for which the database and this node may disagree about the owner."""
        self._may_claim = True
        self._on_news: Callable[[str], None] = lambda key: None

    @property
    def has_peers(self) -> bool:
        return self.lease.peers > 0

    @property
    def is_reachable(self) -> bool:
        return self.lease.is_fresh

    def owns(self, key: str) -> bool:
        return key in self._claims and self._claims[key].owned

    def has_claim(self, key: str) -> bool:
        """Whether the session has an actor here."""
        return key in self._claims

    def is_behind(self, key: str) -> bool:
        return key in self._claims and self._claims[key].behind

    def transcript_version(self, key: str) -> int:
        return self._claim_on(key).known.transcript_version

    def own_row(self, key: str) -> bytes | None:
        claim = self._claims.get(key)
        has_looked = claim and claim.known.transcript_version >= 0
        return claim.known.row if claim and has_looked else self._rows.data(key)

    async def enter(self, key: str) -> OwnershipUpdate | None:
        claim, asked_at = self._claim_on(key), trio.current_time()
        was_owner, was_behind, claim.behind = claim.owned, claim.behind, False
        try:
            result = await self.commit(SessionWrite(key=key, entering=True, sync=False))
        except TurnkeeperError:
            claim.behind |= was_behind
            raise
        self._unsettled.discard(key)
        if not result.is_mine:
            self.peers.watch(key, asked_at)
        if result.missed_runs or result.claimed or was_owner != result.is_mine:
            runs = result.runs if result.missed_runs else None
            return OwnershipUpdate(runs, result.claimed, result.inherited)
        return None

    async def leave(self, key: str, *, with_runs: bool = False) -> None:
        await self.commit(
            SessionWrite(key=key, leaves="anyhow" if with_runs else "if idle", sync=False)
        )

    def forget(self, key: str) -> None:
        if self.owns(key):
            self._unsettled.add(key)
        self._claims.pop(key, None)

    def decline(self, key: str, declined: bool) -> None:
        self._claim_on(key).declined = declined

    def stop_claiming(self) -> None:
        self._may_claim = False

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

    async def send(self, letters: Sequence[Letter]) -> None:
        await self.peers.send(letters)

    async def serve(self, on_news: Callable[[str], None], correspondent: Correspondent) -> None:
        self._on_news = on_news
        await self.peers.serve(self, correspondent)

    async def commit(self, write: SessionWrite) -> WriteResult:
        """Commit a write, in one transaction with the writes that other sessions have ready."""
        key, claim = write.key, self._claim_on(write.key)
        write.known, asked_at = claim.known, self._rows.time
        write.may_claim = self._may_claim and not claim.declined
        write.may_inherit = self.lease.may_inherit
        try:
            if self.lease.trouble:  # Fail at once: the database is known to be away.
                raise WritesRefusedError(self.lease.trouble)
            result: WriteResult = await self.batcher.submit(write)
        except UncertainCommitError:
            # Whatever happened, start again from the database.
            self._claims[key] = claim = SessionClaim()
            claim.behind = True
            self._unsettled.add(key)
            raise
        except TurnkeeperError:
            if write.leaves:
                self._unsettled.add(key)
            raise
        if write.patch or result.missed_row:
            self._rows.put(key, result.row_version, result.row, asked_at)
        if write.entering:
            claim.entered(result)
        else:
            claim.wrote(write, result)
        if result.error:
            raise result.error
        return result

    async def save_usage(self) -> None:
        """Commit the ledger's unsaved charges, with the writes that any sessions have ready."""
        if self.lease.trouble:
            raise WritesRefusedError(self.lease.trouble)
        await self.batcher.submit(None)

    # See `PeerListener`.

    def notified(self, key: str, news: str) -> None:
        claim = self._claims.get(key)
        if news == "unowned":
            if self._may_claim:
                self._tell(key)
        elif claim and (claim.watching if news == "for watchers" else claim.owned):
            self._tell(key)
        elif claim:
            claim.behind = True  # The answer to a write of ours may still be on its way here.

    def polled(self, unowned: list[str], own: dict[str, int]) -> None:
        """The database may call a session ours that we have left, if a crash undid the leaving."""
        missed = [
            key
            for key, runs_version in own.items()
            if not self.owns(key) or runs_version > self._claims[key].known.runs_version
        ]
        for key in sorted({*(unowned if self._may_claim else ()), *missed, *self._unsettled}):
            self._tell(key)

    def _tell(self, key: str) -> None:
        self._claim_on(key).behind = True
        self._on_news(key)

    def _lapsed(self) -> None:
        self.peers.lapsed()
        self._unsettled.update(key for key, claim in self._claims.items() if claim.owned)

    def _claim_on(self, key: str) -> SessionClaim:
        return self._claims.get(key) or self._claims.setdefault(key, SessionClaim())

    async def _commit_batch(self, jobs: list[SessionWrite | None]) -> list[WriteResult | None]:
        """A job of `None` asks only for the ledger's charges to be saved."""
        now_ms, _, floor_ms = self._clock.times()
        writes = [write for write in jobs if write]
        sync = any(write is None or write.sync for write in jobs)
        charges = self._ledger.unsaved() if sync else ()
        job = partial(apply_writes, self._database.node_id, writes, charges, now_ms, floor_ms)
        results = iter(await self._database.transact(job, urgent=True, sync=sync))
        self._ledger.saved(charges)
        return [next(results) if write else None for write in jobs]
