"""Which sessions the index of all sessions lacks: those whose rows differ from when it saw them."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.listing import Query
from turnkeeper.storage.format.table import RowTable
from turnkeeper.storage.interface import RowsByKey
from turnkeeper.storage.search import SearchIndex

if TYPE_CHECKING:
    from turnkeeper.storage.files.storage import FileStorage

_UNSEEN = b""


class FileUnindexed:
    """See `Unindexed`."""

    has_more = False

    def __init__(self, storage: "FileStorage") -> None:
        self._storage = storage
        self._seen: dict[str, bytes] | None = None
        """The row that each session had when it was last indexed. `None` until the first `due`."""

    async def due(self, backlog: RowsByKey, is_building: bool) -> RowsByKey:
        storage = self._storage
        cleared = await storage.use_search_index(SearchIndex.cleared_keys, writes=False)
        if self._seen is None or (cleared is None and not is_building):
            keys = await storage.use_search_index(SearchIndex.session_keys, writes=False)
            self._seen = dict.fromkeys(keys, _UNSEEN)
        self._seen.update(dict.fromkeys(cleared or (), _UNSEEN))
        tables = storage.tables()
        rows = {agent_id: table.rows.copy() for agent_id, table in tables.items()}
        compare = partial(_changed, rows, self._seen.copy(), backlog.copy())
        return await storage.disk.run(lambda: _oldest_first(compare(), tables))

    async def more(self) -> RowsByKey:
        return {}

    async def left(self, backlog: RowsByKey) -> int:
        return len(backlog)

    async def recent(self, count: int) -> RowsByKey:
        return {
            key: table.rows[key]
            for agent_id, table in self._storage.tables().items()
            for _, _, key in reversed(table.matching(Query(limit=count))[0])
            if key.startswith(f"agent:{agent_id}:")
        }

    async def rows_now(self, keys: Collection[str]) -> RowsByKey:
        return {key: self._storage.row_json(key) for key in keys}

    def has_indexed(self, key: str, data: bytes | None) -> bool:
        return (self._seen or {}).get(key) == data

    async def note_indexed(self, rows: Mapping[str, bytes | None]) -> None:
        if self._seen is None:
            return
        for key, data in rows.items():
            if data:
                self._seen[key] = data
            else:
                self._seen.pop(key, None)

    def to_audit(self) -> Collection[str]:
        return self._seen or ()


def _changed(
    tables: Mapping[str, Mapping[str, bytes]], seen: dict[str, bytes], backlog: RowsByKey
) -> RowsByKey:
    """The rows that are neither indexed nor in the backlog as they are now. Empties `seen`."""
    changed: RowsByKey = {
        key: data
        for agent_id, rows in tables.items()
        for key, data in rows.items()
        if seen.pop(key, None) != data and backlog.get(key) != data
        if key.startswith(f"agent:{agent_id}:")  # Old stores have keys such as `global`.
    }
    return changed | {key: None for key in seen if backlog.get(key, _UNSEEN) is not None}


def _oldest_first(rows: RowsByKey, tables: Mapping[str, RowTable]) -> RowsByKey:
    """It only looks keys up, so it may run beside the loop."""

    def updated_at(key: str) -> int:
        facts = table.facts.get(key) if (table := tables.get(agent_of(key))) else None
        return (facts and facts.updated_at) or 0

    return {key: rows[key] for key in sorted(rows, key=updated_at)}
