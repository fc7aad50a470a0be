"""Which sessions the index of all sessions lacks. Every write of a row marks it `unindexed`.

The mark is in the database, so a session that one node has indexed is done for all, and a node
holds one page of the others at a time.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

import trio

from turnkeeper.storage.interface import RowsByKey
from turnkeeper.storage.postgres.row_queries import by_key, counts, for_any
from turnkeeper.storage.search import SearchIndex
from turnkeeper.storage.sql.connection import Sql

if TYPE_CHECKING:
    from turnkeeper.storage.postgres.storage import DatabaseStorage

PAGE_SESSIONS = 2048
_MARKED_AT_ONCE = 10_000

_OWN_KEY = "starts_with(session_key, 'agent:' || agent_id || ':')"
_PAGE = """SELECT session_key, version, data FROM session_rows WHERE unindexed
ORDER BY updated_at LIMIT ?"""
_RECENT = f"""SELECT session_key, data FROM session_rows WHERE agent_id = ? AND archived = false
AND {_OWN_KEY} ORDER BY pinned_at DESC, updated_at DESC, session_key LIMIT ?"""
# A row that is being written is marked by that write, and waiting for it could deadlock.
_MARK_ALL = f"""UPDATE session_rows SET unindexed = true WHERE (session_key, agent_id) IN
(SELECT session_key, agent_id FROM session_rows
WHERE NOT unindexed AND data IS NOT NULL AND {_OWN_KEY}
LIMIT {_MARKED_AT_ONCE} FOR UPDATE SKIP LOCKED)"""
_VERSIONS = """SELECT session_key, version FROM session_rows
WHERE session_key = ANY(?) AND unindexed FOR UPDATE SKIP LOCKED"""
_DONE = "UPDATE session_rows SET unindexed = false WHERE session_key = ANY(?)"


class DatabaseUnindexed:
    """See `Unindexed`."""

    def __init__(self, storage: "DatabaseStorage") -> None:
        self._storage, self._database = storage, storage.database
        self._marked: dict[str, tuple[int, bytes | None]] = {}
        """The versions and rows that were handed out, and are not yet indexed."""
        self.has_more = False

    async def due(self, backlog: RowsByKey, is_building: bool) -> RowsByKey:
        cleared = await self._storage.use_search_index(SearchIndex.cleared_keys, writes=False)
        if cleared is None and not is_building:  # Someone may have emptied the index.
            await self._mark_all()
        due = await self.rows_now(cleared or ()) | await self._page()
        return {key: data for key, data in due.items() if backlog.get(key, b"") != data}

    async def more(self) -> RowsByKey:
        return await self._page()

    async def left(self, backlog: RowsByKey) -> int:
        if not self.has_more:
            return len(backlog)
        statement = "SELECT count(*) FROM session_rows WHERE unindexed"
        (count,) = await self._database.run(lambda sql: sql.execute(statement).fetchone())
        return max(int(count), len(backlog))

    async def recent(self, count: int) -> RowsByKey:
        def read(sql: Sql) -> RowsByKey:
            agent_ids = sorted({agent_id for agent_id, _ in counts(sql)})
            pages = (sql.execute(_RECENT, (agent_id, count)).fetchall() for agent_id in agent_ids)
            return {key: data for page in pages for key, data in reversed(page)}

        return await self._database.run(read)

    async def rows_now(self, keys: Collection[str]) -> RowsByKey:
        found = await self._database.run(partial(by_key, keys)) if keys else {}
        return {key: found[key][1] if key in found else None for key in keys}

    def has_indexed(self, key: str, data: bytes | None) -> bool:
        return False  # It would only save a search for archives, which is indexed here.

    async def note_indexed(self, rows: Mapping[str, bytes | None]) -> None:
        done = [key for key in rows if key in self._marked and self._marked[key][1] == rows[key]]
        if versions := {key: self._marked.pop(key)[0] for key in done}:
            await self._database.transact(partial(_unmark, versions), sync=False)

    def to_audit(self) -> Collection[str]:
        return ()  # No other program writes transcripts here.

    async def _mark_all(self) -> None:
        def mark_some(sql: Sql) -> int:
            return sql.execute(_MARK_ALL).rowcount

        while await self._database.transact(mark_some, sync=False) == _MARKED_AT_ONCE:
            await trio.lowlevel.checkpoint()

    async def _page(self) -> RowsByKey:
        page = await self._database.run(lambda sql: sql.execute(_PAGE, (PAGE_SESSIONS,)).fetchall())
        self._marked = {key: (version, data) for key, version, data in page}
        self.has_more = len(page) == PAGE_SESSIONS
        return {key: data for key, _, data in page}


def _unmark(versions: Mapping[str, int], sql: Sql) -> None:
    locked = for_any(sql, _VERSIONS, versions)
    sql.execute(_DONE, ([key for key, version in locked if version == versions[key]],))
