"""One agent's rows and transcripts in the database, for maintenance."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import trio

from turnkeeper.sessions.inventory import StoredFile, StoredRow
from turnkeeper.storage.format.kinds import OPENING_BYTES, describe
from turnkeeper.storage.format.table import RowTable
from turnkeeper.storage.postgres import chunks
from turnkeeper.storage.postgres.reader import WITH_LAST_PIECE, ChunkReader
from turnkeeper.storage.survey import FolderSurvey

if TYPE_CHECKING:
    from turnkeeper.storage.postgres.storage import DatabaseStorage

T = TypeVar("T")

_SLICE = 250
_SIZE = f"SELECT coalesce(sum(start + length(data)), 0) FROM {WITH_LAST_PIECE} WHERE folder = ?"


class _Rows(NamedTuple):
    path: str
    table: RowTable


class DatabaseSurvey(FolderSurvey):
    def __init__(self, storage: "DatabaseStorage", agent_id: str) -> None:
        layout, tables = storage.layout, storage.rows.tables
        super().__init__(
            storage.reader,
            _Rows(layout.store(agent_id), tables[agent_id]),
            storage.config.session.main_key,
            f"agent:{agent_id}:",
            [_Rows(layout.store(name), rows) for name, rows in tables.items() if name != agent_id],
        )
        self._storage, self.location = storage, storage.location(agent_id)
        self._agent_id = agent_id
        self._stored_folder = storage.reader.stored_as(self.folder)

    async def off_loop(self, job: Callable[[], T]) -> T:
        return await self._storage.disk.run(job)

    async def rows(self, wanted: Callable[[str], bool] = bool) -> list[StoredRow]:
        await self._storage.refresh()  # Or another node's new transcript would pass for an orphan.
        return await super().rows(wanted)

    async def files(self) -> list[StoredFile]:
        """With one that stands for the rows, as `sessions.json` would."""
        store = StoredFile("sessions.json", "other", await self._row_bytes(), 0, "sessions.json")
        return [*await describe_folder(self._storage.reader, self.folder), store]

    async def used_bytes(self) -> int:
        (size,) = await self._storage.database.run(
            lambda sql: sql.execute(_SIZE, (self._stored_folder,)).fetchone()
        )
        return int(size) + await self._row_bytes()

    async def _row_bytes(self) -> int:
        rows = dict(self._store.table.rows)
        return await self.off_loop(lambda: sum(len(key) + len(row) for key, row in rows.items()))

    async def _remove(self, names: list[str]) -> None:
        for start in range(0, len(names), _SLICE):
            some = names[start : start + _SLICE]
            remove = partial(chunks.remove, folder=self._stored_folder, names=some)
            await self._storage.database.run(remove)
        await self._storage.use_search_index(
            lambda index: index.forget_files(self._agent_id, names), writes=True
        )


async def describe_folder(reader: ChunkReader, folder: str) -> list[StoredFile]:
    def describe_all(some: Sequence[str]) -> list[StoredFile]:
        reader.read_ahead(folder, some, OPENING_BYTES)
        return [file for name in some if (file := describe(reader, folder, name))]

    names, files = await reader.run(partial(reader.names, folder)), list[StoredFile]()
    for start in range(0, len(names), _SLICE):
        await trio.lowlevel.checkpoint()
        files += await reader.run(partial(describe_all, names[start : start + _SLICE]))
    return files
