"""The recall index, in the database. Any node adds to it, a slice in each transaction."""

from collections.abc import Callable, Sequence
from functools import partial

import trio

from turnkeeper import jsontext
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.lineage import FolderCache, family_files
from turnkeeper.storage.format.patches import session_row
from turnkeeper.storage.passages import MAX_THREADS
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.passages import DatabasePassages, forget_index, lock_index
from turnkeeper.storage.postgres.reader import ChunkReader
from turnkeeper.transcript.recall import Hit

# Cutting a slice into words takes a while, and holds only this session's index.
_SETTINGS = """SELECT set_config('idle_in_transaction_session_timeout', '20s', true),
set_config('synchronous_commit', 'off', true)"""


class DatabaseRecall:
    """As `RecallIndex`."""

    def __init__(self, layout: Layout, reader: ChunkReader, database: Database) -> None:
        self._layout, self._reader, self._database = layout, reader, database
        self._names = FolderCache()
        self._threads = trio.CapacityLimiter(MAX_THREADS)

    async def search(self, key: str, query: str, around: str | None = None) -> Sequence[Hit]:
        if around and (reference := jsontext.well_formed(around).strip()):
            return await self._caught_up(key, lambda passages: passages.around(reference))
        return await self._caught_up(key, lambda passages: passages.search(query))

    async def update(self, key: str) -> None:
        await self._caught_up(key, lambda passages: ())

    async def forget(self, key: str) -> None:
        await self._database.transact(partial(forget_index, key))

    async def _caught_up(
        self, key: str, ask: Callable[[DatabasePassages], Sequence[Hit]]
    ) -> Sequence[Hit]:
        reader = self._reader

        def step() -> Sequence[Hit] | None:
            reader.sql.execute(_SETTINGS)
            lock_index(key, reader.sql)
            # The row is read under the lock: the session may have been reset or deleted elsewhere.
            if not (row := self._row(key)):
                return ()
            passages = DatabasePassages(reader, key)
            paths = family_files(reader, self._layout, key, row, self._names)
            return ask(passages) if passages.catch_up(paths) else None

        while True:
            async with self._threads:
                if (hits := await reader.transact(step)) is not None:
                    return hits

    def _row(self, key: str) -> Row | None:
        statement = "SELECT data FROM session_rows WHERE session_key = ? AND agent_id = ?"
        found = self._reader.sql.execute(statement, (key, agent_of(key))).fetchone()
        return session_row(found[0]) if found else None
