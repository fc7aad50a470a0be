"""Each node's copy of the rows. Lists are served from it, once it has asked what has changed.

- A row is replaced only by a higher version of it, so answers may arrive in any order.
- Changes are found by transaction snapshot. A counter would skip some: commits are out of order.
- A deleted row stays in the database for a while with no data, so that every node sees the
  deletion. A node that may have missed one, or seen a fail-over, reads all the rows again.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.batches import Batcher, in_halves
from turnkeeper.storage.format.table import RowTable
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.vacuum import TOMBSTONE_SECONDS
from turnkeeper.storage.sql.connection import Sql, for_each_row

_SELECT = "SELECT session_key, agent_id, version, data FROM session_rows"
_SINCE = f"""{_SELECT} WHERE written_in >= pg_snapshot_xmin(?::pg_snapshot)
AND NOT pg_visible_in_snapshot(written_in, ?::pg_snapshot)"""

_Name = tuple[str, str]
"""A key and its agent. Old stores have keys, such as `global`, that do not name one."""


class RowCache:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.tables: defaultdict[str, RowTable] = defaultdict(lambda: RowTable({}))
        self._versions: dict[_Name, int] = {}
        self._deleted: dict[_Name, int] = {}
        self._snapshot: str | None = None
        """Which transactions had ended when we last asked."""
        self._doubted = False
        self.batcher = Batcher[str | None](partial(in_halves, self._refresh))

    def data(self, key: str) -> bytes | None:
        table = self.tables.get(agent_of(key))
        return table.rows.get(key) if table else None

    def put(self, key: str, agent_id: str, version: int, data: bytes | None) -> None:
        if version > self._versions.get(name := (key, agent_id), 0):
            self._versions[name] = version
            self.tables[agent_id].put(key, data)
            if data is None:
                self._deleted[name] = version

    async def refresh(self, key: str | None = None) -> None:
        """One row, or all."""
        await self.batcher.submit(key)

    def doubt(self) -> None:
        """Read all rows at the next refresh: a deletion or a fail-over may have been missed."""
        self._doubted = True

    async def keep_up(self) -> None:
        """Refresh often enough to see every deletion, and drop the versions of deleted rows."""
        while True:
            deleted, self._deleted = self._deleted, {}
            await trio.sleep(TOMBSTONE_SECONDS / 10)
            for name, version in deleted.items():
                if self._versions.get(name) == version:
                    del self._versions[name]
            with suppress(TurnkeeperError):
                await self.refresh()

    async def _refresh(self, keys: list[str | None]) -> list[None]:
        if self._doubted:
            self._doubted, self._snapshot = False, None
        if None in keys or self._snapshot is None:
            since, known = self._snapshot, {} if self._snapshot else dict(self._versions)
            self._snapshot, changed = await self._database.run(partial(_changes, since))
            if known:
                self._take_back(known, changed)
        else:
            statement, wanted = f"{_SELECT} WHERE session_key IN ({{}})", [(k,) for k in set(keys)]
            changed = await self._database.run(lambda sql: for_each_row(sql, statement, wanted))
        for row in changed:
            self.put(*row)
        return [None] * len(keys)

    def _take_back(self, known: dict[_Name, int], everything: Sequence[Any]) -> None:
        """Drop the cached rows and versions that the database no longer has."""
        stored = {(key, agent_id): version for key, agent_id, version, _ in everything}
        for (key, agent_id), version in known.items():
            if stored.get((key, agent_id), 0) < version == self._versions.get((key, agent_id)):
                del self._versions[key, agent_id]
                if (key, agent_id) not in stored:
                    self.tables[agent_id].put(key, None)


def _changes(since: str | None, sql: Sql) -> tuple[str, Sequence[Any]]:
    """Transactions commit out of order, so a counter would skip some. A snapshot does not."""
    (snapshot,) = sql.execute("SELECT pg_current_snapshot()::text").fetchone()
    found = sql.execute(_SINCE, (since, since)) if since else sql.execute(_SELECT)
    return snapshot, found.fetchall()
