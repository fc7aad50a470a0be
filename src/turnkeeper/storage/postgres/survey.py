"""One agent's rows and transcripts in the database, for maintenance, export and erasure.

A survey reads the `Candidates` for removal, and what `catalogue` says leads to them. The rest is
only counted. Only a clean-up on demand reads everything, and only to fix missing transcripts or
when the store is past its disk budget.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec.structs import replace

from turnkeeper.sessions.inventory import NOT_YET, Inventory, StoredFile, StoredRow, names_of
from turnkeeper.sessions.limits import Limits
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.erasure import find_traces
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.postgres import catalogue, chunks, row_queries
from turnkeeper.storage.postgres.candidates import Candidates
from turnkeeper.storage.postgres.catalogue import ARCHIVES_OF, OWNER_KINDS, Related
from turnkeeper.storage.postgres.reader import WITH_LAST_PIECE
from turnkeeper.storage.postgres.row_queries import range_of
from turnkeeper.storage.postgres.row_table import link
from turnkeeper.storage.survey import FolderSurvey

if TYPE_CHECKING:
    from turnkeeper.storage.postgres.storage import DatabaseStorage

T = TypeVar("T")

_SLICE = 250

_SIZE = f"SELECT coalesce(sum(start + length(data)), 0) FROM {WITH_LAST_PIECE} WHERE folder = ?"
_ROWS_SIZE = """SELECT coalesce(sum(length(session_key) + length(data)), 0) FROM session_rows
WHERE agent_id = ?"""
_ROWS = "SELECT session_key, data FROM session_rows WHERE agent_id = ? AND data IS NOT NULL"
_FORKS = """SELECT session_key, agent_id, data FROM session_rows
WHERE agent_id <> ? AND data IS NOT NULL AND position(? IN data) > 0"""


class DatabaseSurvey(FolderSurvey):
    def __init__(self, storage: "DatabaseStorage", agent_id: str) -> None:
        main_key, self._layout = storage.config.session.main_key, storage.layout
        super().__init__(
            storage.reader, self._layout.store(agent_id), main_key, f"agent:{agent_id}:"
        )
        self._storage, self._reader, self._agent_id = storage, storage.reader, agent_id
        self.location = storage.location(agent_id)
        self._stored_folder = storage.reader.stored_as(self.folder)
        self._candidates = Candidates(agent_id, self._stored_folder, main_key)
        self._phase: Literal["limits", "budget next", "budget"] = "limits"
        """Ages and the cap come first. The budget then starts if the store is still past it."""

    async def off_loop(self, job: Callable[[], T]) -> T:
        return await self._storage.disk.run(job)

    # All of the store

    async def rows(self, wanted: Callable[[str], bool] = bool) -> list[StoredRow]:
        found = await self._fetch(_ROWS, self._agent_id)
        return await self._stored_rows({key: data for key, data in found if wanted(key)})

    async def files(self) -> list[StoredFile]:
        files = await catalogue.describe_files(self._reader, self.folder, await self._names())
        return [*files, _standing_for(await self._sum(_ROWS_SIZE, self._agent_id))]

    async def lent(self) -> list[str]:
        forks = await self._fetch(_FORKS, self._agent_id, self._key_prefix.encode())
        return await self._lent_to({(key, agent_id): data for key, agent_id, data in forks})

    async def used_bytes(self) -> int:
        rows_size = await self._sum(_ROWS_SIZE, self._agent_id)
        return rows_size + await self._sum(_SIZE, self._stored_folder)

    # Parts of it

    async def oldest_archive(self) -> int | None:
        await catalogue.catch_up(self._reader)
        statement, folder = f"SELECT min(archived_at) FROM {ARCHIVES_OF}", self._stored_folder
        times = [(await self._fetch(statement, folder, kind))[0][0] for kind in OWNER_KINDS]
        return min((time for time in times if time is not None), default=None)

    async def count_capped(self, limits: Limits, occasion: Occasion | None = None) -> int:
        count = partial(self._candidates.count_capped, limits, occasion)
        return await self._storage.database.run(count)

    async def due(self, limits: Limits, occasion: Occasion, with_files: bool) -> Inventory:
        used_bytes = await self.used_bytes() if with_files and limits.max_bytes else 0
        is_over = used_bytes > (limits.max_bytes or math.inf)
        if occasion.fix_missing or (is_over and occasion.on_demand):
            return await super().due(limits, occasion, with_files)
        run, candidates = self._storage.database.run, self._candidates
        if with_files:
            await catalogue.catch_up(self._reader)
        if self._phase == "limits":
            part = await run(partial(candidates.by_age_and_cap, limits, occasion, with_files))
            self._phase = "limits" if part.has_more else "budget next"
            if is_over:
                part = part._replace(has_more=True, budget_step=NOT_YET)
        elif is_over or (self._phase == "budget" and used_bytes > limits.target_bytes):
            part, self._phase = await run(candidates.for_budget), "budget"
        else:
            return Inventory(())
        rows = await self._stored_rows(part.rows)
        inventory = Inventory(rows, budget_step=part.budget_step, has_more=part.has_more)
        if with_files:
            inventory = await self._with_files(inventory, part.file_names, used_bytes)
        # Counted after the rows were read, or those that another node has just removed would seem
        # to be there still, and too many would go.
        capped = await self.count_capped(limits, occasion)
        total = (await self._storage.row_counts()).get(self._agent_id, 0)
        counted = [row for row in rows if limits.caps(row.key) and occasion.may_remove(row)]
        return replace(
            inventory,
            is_capping=candidates.is_capping and self._phase != "budget",
            other_rows=total - len(inventory.rows),
            other_capped=capped - len(counted),
        )

    async def rows_naming(self, names: Collection[str]) -> list[StoredRow]:
        links = [link("file", name) for name in names]
        found = await self._storage.database.run(partial(row_queries.by_link, links))
        return await self._own_rows(found)

    async def keys_starting(self, prefixes: Collection[str]) -> set[str]:
        await catalogue.catch_up(self._reader)
        of_rows = """SELECT session_key FROM session_rows
        WHERE agent_id = ? AND data IS NOT NULL AND session_key >= ? AND session_key < ?"""
        of_files = "SELECT owner FROM transcripts WHERE folder = ? AND owner >= ? AND owner < ?"
        return {
            key
            for prefix in sorted(prefixes)
            for statement, place in ((of_rows, self._agent_id), (of_files, self._stored_folder))
            for (key,) in await self._fetch(statement, place, *range_of(prefix))
        }

    async def around(self, key: str, row: Row | None) -> Inventory:
        return await self.for_erasure(key, row, [self.folder], None, with_unowned=False)

    async def for_erasure(
        self,
        key: str,
        row: Row | None,
        folders: Sequence[str],
        record: bytes | None,
        *,
        with_unowned: bool = True,
    ) -> Inventory:
        """As `around`, in these folders, and with the traces in `record`.

        It also has the archives that name no session, since an erasure tells of those.
        """
        await catalogue.catch_up(self._reader)
        reader, nothing = self._reader, Inventory(())
        find = partial(find_traces, reader, self._layout, key, row, nothing, (), record)
        traces, _ = await reader.run(find)
        files = await self._fetch("SELECT name FROM transcripts WHERE owner = ?", key)
        for folder in map(reader.stored_as, folders) if with_unowned else ():
            files += await self._fetch(f"SELECT name FROM {ARCHIVES_OF}", folder, "unknown")
        names = traces.transcripts | {read_name(name).transcript for (name,) in files}
        found = await catalogue.related(reader, names | {f"{each}.jsonl" for each in traces.ids})
        return Inventory(await self._own_rows(found.rows), _files_in(found, folders))

    async def _with_files(self, due: Inventory, names: list[str], used_bytes: int) -> Inventory:
        """Add these files and the rows' own, with the rows that may keep any of them."""
        transcripts = [read_name(name).transcript for name in names]
        transcripts += [name for row in due.rows for name in names_of(row)]
        is_for_budget = bool(due.budget_step and due.budget_step.rounds)
        found = await catalogue.related(self._reader, transcripts, with_parents=is_for_budget)
        keys = {row.key for row in due.rows}
        others = [row for row in await self._own_rows(found.rows) if row.key not in keys]
        files = _files_in(found, [self.folder])
        return replace(
            due,
            rows=[*due.rows, *(replace(row, protected=True) for row in others)],
            files=[*files, _standing_for(max(used_bytes - sum(file.size for file in files), 0))],
            lent=await self._lent_to(found.rows),
        )

    # Reading and removing

    async def _own_rows(self, rows: Mapping[tuple[str, str], bytes]) -> list[StoredRow]:
        own = {key: data for (key, agent_id), data in rows.items() if agent_id == self._agent_id}
        return await self._stored_rows(own)

    async def _lent_to(self, rows: Mapping[tuple[str, str], bytes]) -> list[str]:
        def borrowed(name: tuple[str, str]) -> str | None:
            return self._borrowed(self._layout.sessions(name[1]), name[0], rows[name])

        return await self._each([name for name in rows if name[1] != self._agent_id], borrowed)

    async def _names_like(self, transcripts: Collection[str]) -> list[str]:
        stems = [name.removesuffix(".jsonl") for name in sorted(transcripts)]
        found = await self._each(stems, partial(self._reader.names_with, self.folder))
        return [name for names in found for name in names]

    async def _remove(self, names: list[str]) -> None:
        for start in range(0, len(names), _SLICE):
            await self._remove_slice(names[start : start + _SLICE])

    async def _remove_slice(self, names: list[str]) -> None:
        await catalogue.catch_up(self._reader)
        found = await catalogue.related(self._reader, [read_name(n).transcript for n in names])
        keys = {key for key, _ in found.rows}
        keys.update(file.owner for file in _files_in(found, [self.folder]) if file.owner)
        remove = partial(chunks.remove, folder=self._stored_folder, names=names)
        await self._storage.database.transact(remove)
        await self._storage.use_search_index(
            lambda index: index.forget_files(self._agent_id, names, keys), writes=True
        )

    async def _fetch(self, statement: str, *parameters: object) -> list[Any]:
        database = self._storage.database
        return await database.run(lambda sql: sql.execute(statement, parameters).fetchall())

    async def _sum(self, statement: str, parameter: str) -> int:
        return int((await self._fetch(statement, parameter))[0][0])


def _standing_for(size: int) -> StoredFile:
    """A file for the bytes that are in no listed one, as the rows would be in `sessions.json`."""
    return StoredFile("sessions.json", "other", size, 0, "sessions.json")


def _files_in(found: Related, folders: Iterable[str]) -> list[StoredFile]:
    return [file for folder in folders for file in found.files.get(folder, ())]
