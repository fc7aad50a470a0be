"""The roles of `Storage` that are plain SQL, and so the same on every backend."""

import hashlib
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from turnkeeper.runs.record import RunRecord
from turnkeeper.storage.sql import inbox, records
from turnkeeper.storage.sql.backlogs import Backlog, BacklogReader, SoleReader
from turnkeeper.storage.sql.children import Children
from turnkeeper.storage.sql.connection import Transact, query, write
from turnkeeper.storage.sql.cron import CronTables
from turnkeeper.storage.sql.deliveries import Outbox
from turnkeeper.storage.sql.links import Links
from turnkeeper.storage.sql.tokens import Tokens
from turnkeeper.storage.sql.waits import WaitTable
from turnkeeper.storage.steady_clock import HOLD_SECONDS, SteadyClock

T = TypeVar("T")


class SharedTables:
    """A base class of every backend. See `Storage` for what each method promises."""

    def __init__(self, transact: Transact, clock: SteadyClock) -> None:
        self.steady_clock = clock
        self.children = Children(transact)
        self.cron = CronTables(transact, clock)
        self.deliveries = Outbox(transact, clock)
        self.links = Links(transact)
        self.tokens = Tokens(transact)
        self.waits = WaitTable(transact, clock)
        self._transact = transact
        self._answered: set[str] = set()

    async def resume_clock(self) -> None:
        """Call it once at the start: the steady clock learns when the store was last used."""
        ended_at = await self._transact(lambda sql: inbox.last_sure_time(sql, HOLD_SECONDS * 1000))
        if ended_at is not None:
            self.steady_clock.continue_from(ended_at)

    def reader_of(self, backlog: Backlog[T]) -> BacklogReader[T]:
        return SoleReader(self._transact, backlog)

    async def find_run(self, key: str | None, run_id: str) -> RunRecord | None:
        now_ms = self.steady_clock.now_ms()
        return await self._transact(lambda sql: inbox.find(sql, key, run_id, now_ms))

    async def unfinished_runs(self) -> Sequence[RunRecord]:
        return await self._transact(inbox.unfinished)

    async def recorded_keys(self, prefixes: Collection[str]) -> set[str]:
        return await self._transact(partial(records.keys_starting, prefixes))

    async def records_of(self, key: str) -> dict[str, list[dict[str, Any]]]:
        return await self._transact(partial(records.records_of, key))

    async def has_answered(self, address: str) -> bool:
        if address in self._answered:
            return True
        statement = "SELECT 1 FROM answered_addresses WHERE digest IN (?, '*')"
        return bool(await query(self._transact, statement, _digest(address)))

    async def note_answered(self, address: str) -> None:
        if address not in self._answered:
            statement = "INSERT INTO answered_addresses VALUES (?) ON CONFLICT DO NOTHING"
            await write(self._transact, statement, _digest(address))
            self._answered.add(address)


def _digest(address: str) -> str:
    """An address may hold a credential, so the address itself is not stored."""
    return hashlib.sha256(address.encode(errors="replace")).hexdigest()
