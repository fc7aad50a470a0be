"""One agent's rows and transcripts in the database, for maintenance, export and erasure.

A survey reads the rows and files that a limit may remove, oldest first, and what `catalogue` says
leads to them. The rest is only counted. A pass after a write takes `PASS_SIZE` of them at a time.
Only `fix_missing`, and a store that is past its disk budget, read everything.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from turnkeeper.sessions.inventory import Inventory, StoredFile, StoredRow, names_of
from turnkeeper.sessions.limits import PROBE_AGE_MS, PROBE_PREFIX, Limits
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.erasure import find_traces
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.postgres import catalogue, chunks, row_queries
from turnkeeper.storage.postgres.catalogue import OWNER_KINDS, Related
from turnkeeper.storage.postgres.reader import WITH_LAST_PIECE
from turnkeeper.storage.postgres.row_queries import range_of
from turnkeeper.storage.postgres.row_table import LARGEST, Group, as_bigint, group_of, link
from turnkeeper.storage.survey import FolderSurvey

if TYPE_CHECKING:
    from turnkeeper.storage.postgres.storage import DatabaseStorage

T = TypeVar("T")

PASS_SIZE = 1000
_SLICE = 250
_START = (-LARGEST - 1, "")

_SIZE = f"SELECT coalesce(sum(start + length(data)), 0) FROM {WITH_LAST_PIECE} WHERE folder = ?"
_ROWS_SIZE = """SELECT coalesce(sum(length(session_key) + length(data)), 0) FROM session_rows
WHERE agent_id = ?"""
_ROWS = "SELECT session_key, data FROM session_rows WHERE agent_id = ? AND data IS NOT NULL"
_OLDEST_ROWS = """SELECT updated_at, session_key, data FROM session_rows
WHERE agent_id = ? AND row_group = '{}' AND archived = false AND pinned_at = 0
AND updated_at >= ? AND (updated_at, session_key) > (?, ?)
ORDER BY updated_at, session_key LIMIT ?"""
_OLD_PROBES = f"""{_ROWS} AND session_key >= ? AND session_key < ? AND row_group = 'synthetic'
AND updated_at + 0 BETWEEN 1 AND ? LIMIT ?"""
_ARCHIVES = "transcripts WHERE folder = ? AND owner_kind = ? AND archived_at IS NOT NULL"
_OLD_ARCHIVES = f"""SELECT archived_at, name FROM {_ARCHIVES}
AND archived_at < ? AND (archived_at, name) > (?, ?) ORDER BY archived_at, name LIMIT ?"""
_UNNAMED = """SELECT name FROM transcripts WHERE folder = ? AND archived_at IS NULL
AND (? OR owner_kind <> 'personal' OR kind <> 'transcript')
AND NOT EXISTS (SELECT FROM row_links WHERE link = name_link AND agent_id = ?)"""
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
        self._read_up_to: dict[tuple[str, str], tuple[int, str]] = {}
        """Where the last `due` stopped in each group of rows, and each kind of archive."""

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
        statement, folder = f"SELECT min(archived_at) FROM {_ARCHIVES}", self._stored_folder
        times = [(await self._fetch(statement, folder, kind))[0][0] for kind in OWNER_KINDS]
        return min((time for time in times if time is not None), default=None)

    async def count_capped(self, limits: Limits) -> int:
        counts = await self._storage.database.run(row_queries.counts)
        return sum(counts[self._agent_id, group] for group in _capped_groups(limits))

    async def due(self, limits: Limits, occasion: Occasion, with_files: bool) -> Inventory:
        used_bytes = await self.used_bytes() if with_files and limits.max_bytes else 0
        if occasion.fix_missing or used_bytes > (limits.max_bytes or math.inf):
            return await super().due(limits, occasion, with_files)
        most = LARGEST if occasion.on_demand else PASS_SIZE
        capped = await self.count_capped(limits)
        spared = await self._count_spared(limits, occasion) if capped > limits.cap else 0
        is_pressed = capped - spared >= occasion.cap_trigger(limits)
        rows = await self._due_rows(limits, occasion, is_pressed * (capped - limits.cap), most)
        inventory = Inventory(rows, has_more=len(rows) >= most)
        if with_files:
            names = await self._due_files(limits, occasion, most)
            inventory = await self._with_files(inventory, names, used_bytes)
            inventory = replace(inventory, has_more=inventory.has_more or len(names) >= most)
        # Counted again, or rows that another node has removed meanwhile would make room twice.
        counts = await self._storage.database.run(row_queries.counts)
        own = {group: count for (agent, group), count in counts.items() if agent == self._agent_id}
        capped = sum(own.get(group, 0) for group in _capped_groups(limits)) - spared
        counted = [row for row in rows if limits.caps(row.key) and occasion.may_remove(row)]
        return replace(
            inventory,
            other_rows=sum(own.values()) - len(inventory.rows),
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
            files += await self._fetch(f"SELECT name FROM {_ARCHIVES}", folder, "unknown")
        names = traces.transcripts | {read_name(name).transcript for (name,) in files}
        found = await catalogue.related(reader, names | {f"{each}.jsonl" for each in traces.ids})
        return Inventory(await self._own_rows(found.rows), _files_in(found, folders))

    # Choosing what is due

    async def _count_spared(self, limits: Limits, occasion: Occasion) -> int:
        """How many rows of the capped groups do not use up the cap: the busy, and the main one."""
        keys = sorted({*occasion.busy, self._key_prefix + self._main_key})
        own = [key for key in keys if key.startswith(self._key_prefix)]
        found = await self._storage.database.run(partial(row_queries.by_key, own))
        groups = (
            group_of(k, self._agent_id, read_row(row)) for k, (_, row) in found.items() if row
        )
        return sum(group in _capped_groups(limits) for group in groups)

    async def _due_rows(
        self, limits: Limits, occasion: Occasion, excess: int, most: int
    ) -> list[StoredRow]:
        """The rows that are past their age, and the first `excess` that the cap would take."""
        rows: dict[str, bytes] = {}
        expired_before, wanted = occasion.now_ms - limits.age.ms, excess
        for group in ("synthetic", "personal"):
            if len(rows) < most and (
                group == "synthetic" or limits.age.written or limits.cap_written
            ):
                is_aged = group == "synthetic" or limits.age.written
                count = wanted if group in _capped_groups(limits) else 0
                before = expired_before if is_aged else -math.inf
                oldest = await self._oldest_rows(group, count, before, most - len(rows))
                rows |= oldest
                wanted -= sum(key not in occasion.busy for key in oldest)
        if excess:
            keys, before = range_of(self._key_prefix + PROBE_PREFIX), occasion.now_ms - PROBE_AGE_MS
            rows.update(await self._fetch(_OLD_PROBES, self._agent_id, *keys, before - 1, most))
        return await self._stored_rows(rows)

    async def _oldest_rows(
        self, group: str, count: int, before: float, most: int
    ) -> dict[str, bytes]:
        """A group's first `count` rows, and any more that were last updated `before`."""
        rows, statement = dict[str, bytes](), _OLDEST_ROWS.format(group)
        while True:
            last = self._read_up_to.get(("rows", group), _START)
            page = await self._fetch(statement, self._agent_id, last[0], *last, _SLICE)
            for updated_at, key, data in page:
                if len(rows) >= most or (len(rows) >= count and updated_at >= before):
                    return rows
                rows[key], self._read_up_to["rows", group] = data, (updated_at, key)
            if len(page) < _SLICE:
                return rows

    async def _due_files(self, limits: Limits, occasion: Occasion, most: int) -> list[str]:
        """The archives that may be past their age; on demand also the files that no row names."""
        await catalogue.catch_up(self._reader)
        names, folder = list[str](), self._stored_folder
        written_ms = [age.ms for age in (limits.age, limits.reset_age) if age.written]
        for kind in OWNER_KINDS:
            age_ms = (
                min(written_ms, default=math.inf) if kind == "personal" else limits.shortest_age_ms
            )
            last, before = self._read_up_to.get(("files", kind), _START), occasion.now_ms - age_ms
            given = (folder, kind, as_bigint(before), *last, most - len(names))
            if page := await self._fetch(_OLD_ARCHIVES, *given):
                self._read_up_to["files", kind] = page[-1]
                names += [name for _, name in page]
        if occasion.on_demand:
            unnamed = await self._fetch(_UNNAMED, folder, limits.age.written, self._agent_id)
            names += [name for (name,) in unnamed]
        return names

    async def _with_files(self, due: Inventory, names: list[str], used_bytes: int) -> Inventory:
        """Add these files and the rows' own, with the rows that may keep any of them."""
        transcripts = [read_name(name).transcript for name in names]
        transcripts += [name for row in due.rows for name in names_of(row)]
        found, keys = await catalogue.related(self._reader, transcripts), {r.key for r in due.rows}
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


def _capped_groups(limits: Limits) -> tuple[Group, ...]:
    return ("synthetic", "personal") if limits.cap_written else ("synthetic",)


def _standing_for(size: int) -> StoredFile:
    """A file for the bytes that are in no listed one, as the rows would be in `sessions.json`."""
    return StoredFile("sessions.json", "other", size, 0, "sessions.json")


def _files_in(found: Related, folders: Iterable[str]) -> list[StoredFile]:
    return [file for folder in folders for file in found.files.get(folder, ())]
