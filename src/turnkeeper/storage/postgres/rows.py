"""Each node's copy of the rows. Lists are served from it, once it has asked what has changed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.files.batches import Batcher
from turnkeeper.storage.files.table import RowTable
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.sql import Sql, for_each_row

_COLUMNS = "session_key, agent_id, version, data"


class RowCache:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.tables: defaultdict[str, RowTable] = defaultdict(lambda: RowTable({}))
        self.versions: dict[str, int] = {}
        self._horizon = "0"
        """Every transaction before this one had ended when we last asked."""
        self.batcher = Batcher[str | None](self._refresh)

    def data(self, key: str) -> bytes | None:
        table = self.tables.get(agent_of(key))
        return table.rows.get(key) if table else None

    def put(self, key: str, agent_id: str, version: int, data: bytes | None) -> None:
        if version > self.versions.get(key, 0):
            self.versions[key] = version
            self.tables[agent_id].put(key, data)

    async def refresh(self, key: str | None = None) -> None:
        """One row, or all."""
        await self.batcher.submit(key)

    async def _refresh(self, keys: list[str | None]) -> list[None]:
        if None in keys:
            self._horizon, changed = await self._database.run(self._all_changes)
        else:
            statement = f"SELECT {_COLUMNS} FROM session_rows WHERE session_key IN ({{}})"
            wanted = [(key,) for key in set(keys)]
            changed = await self._database.run(lambda sql: for_each_row(sql, statement, wanted))
        for row in changed:
            self.put(*row)
        return [None] * len(keys)

    def _all_changes(self, sql: Sql) -> tuple[str, Sequence[Any]]:
        """Transactions commit out of order, so a counter would skip some. A snapshot does not."""
        (horizon,) = sql.execute("SELECT pg_snapshot_xmin(pg_current_snapshot())::text").fetchone()
        statement = f"SELECT {_COLUMNS} FROM session_rows WHERE written_in >= ?::xid8"
        return horizon, sql.execute(statement, (self._horizon,)).fetchall()
