"""Removing every trace of one session from the database, and from this node's log."""

import os
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.erasure import Traces, clean_logs, find_traces
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.postgres import chunks
from turnkeeper.storage.postgres.passages import forget_index
from turnkeeper.storage.postgres.row_queries import range_of
from turnkeeper.storage.sql import usage
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.migrations import tables_with

if TYPE_CHECKING:
    from turnkeeper.storage.postgres.storage import DatabaseStorage

_RECORD = """INSERT INTO erasures VALUES (?, ?)
ON CONFLICT (session_key) DO UPDATE SET traces = excluded.traces"""


class DatabaseErasure:
    """See `Erasure`."""

    def __init__(self, storage: "DatabaseStorage", key: str) -> None:
        self._storage, self._reader, self._layout = storage, storage.reader, storage.layout
        self._key, self._agent_id = key, agent_of(key)
        self._own = self._reader.stored_as(self._layout.own)
        self._trash = f"{self._own}/trash/{self._agent_id}."
        self._folders = [self._layout.sessions(self._agent_id)]
        self._traces = Traces()
        self.unattributed: Sequence[str] = ()

    @property
    def forks(self) -> Collection[str]:
        return self._traces.forks

    async def find(self) -> None:
        storage, reader, key = self._storage, self._reader, self._key
        self._folders += await storage.database.run(self._trashed)
        statement = "SELECT traces FROM erasures WHERE session_key = ?"
        found = await storage.database.run(lambda sql: sql.execute(statement, (key,)).fetchone())
        row, earlier = storage.own_row(key), found[0] if found else None
        survey = storage.survey(self._agent_id)
        inventory = await survey.for_erasure(key, row, self._folders, earlier)
        below = await storage.rows_below([key])

        def find() -> None:
            self._traces, self.unattributed = find_traces(
                reader, self._layout, key, row, inventory, below, earlier
            )
            reader.sql.execute(_RECORD, (key, msgspec.json.encode(self._traces)))

        await reader.run(find)

    async def finish(self) -> int:
        await self._storage.usage.save()  # So that no charge brings the name back.
        disk, mentions = self._storage.disk, self._traces.mentions(self._key)
        await disk.run(partial(clean_logs, disk, self._layout, mentions))
        names = await self._reader.run(lambda: {f: self._own_names(f) for f in self._folders})
        return await self._storage.database.transact(partial(self._remove, names))

    def _trashed(self, sql: Sql) -> list[str]:
        statement = "SELECT DISTINCT folder FROM transcripts WHERE folder >= ? AND folder < ?"
        found = sql.execute(statement, range_of(self._trash)).fetchall()
        return [self._reader.path_of(folder) for (folder,) in found]

    def _own_names(self, folder: str) -> list[str]:
        own = self._traces.transcripts
        stems = {name.removesuffix(".jsonl") for name in own}
        names = {name for stem in sorted(stems) for name in self._reader.names_with(folder, stem)}
        return sorted(name for name in names if read_name(name).transcript in own)

    def _remove(self, names: dict[str, list[str]], sql: Sql) -> int:
        forget_index(self._key, sql)
        self._storage.search_index(sql, writes=True).forget(self._key)
        for folder, own in names.items():
            chunks.remove(sql, self._reader.stored_as(folder), own)
        digest = os.path.basename(self._layout.private_notes(self._key))
        notes = sql.execute(
            """DELETE FROM notes WHERE folder = ? OR (starts_with(folder, ?) AND folder LIKE ?)
            RETURNING folder, name""",
            (f"{self._own}/notes/{digest}", self._trash, f"%/notes/{digest}"),
        ).fetchall()
        usage.anonymise(sql, self._key)
        for table in ("erasures", *tables_with("session_key")):
            # A message that another node has accepted meanwhile starts the session anew.
            ended = "AND expires_at IS NOT NULL" if table == "runs" else ""
            sql.execute(f"DELETE FROM {table} WHERE session_key = ? {ended}", (self._key,))
        return sum(map(len, names.values())) + len(set(notes))
