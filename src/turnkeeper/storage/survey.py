"""One store's rows and files for maintenance: looking them over, and removing files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol, TypeVar

import trio

from turnkeeper.disk import FileReader
from turnkeeper.sessions.inventory import StoredFile, StoredRow
from turnkeeper.sessions.limits import is_protected
from turnkeeper.storage.format.kinds import (
    SESSION_FILE,
    describe,
    last_part,
    quoted_text,
    read_name,
)
from turnkeeper.storage.format.layout import transcript_name
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.format.table import RowTable

A = TypeVar("A")
T = TypeVar("T")

_SLICE = 250


class StoreView(Protocol):
    """A store, whose transcripts are beside its path."""

    @property
    def path(self) -> str: ...

    @property
    def table(self) -> RowTable: ...


class FolderSurvey(ABC):
    """See `Survey`. Only `remove` changes anything."""

    def __init__(
        self,
        disk: FileReader,
        store: StoreView,
        main_key: str,
        key_prefix: str = "agent:",
        others: Sequence[StoreView] = (),
    ) -> None:
        """A key without the prefix is in a form that no actor answers to, so its row is kept."""
        self._disk, self._store, self._others = disk, store, others
        self._main_key, self._key_prefix = main_key, key_prefix
        self.location, self.folder = store.path, os.path.dirname(store.path)

    async def off_loop(self, job: Callable[[], T]) -> T:
        return await self._disk.run(job)

    async def rows(self, wanted: Callable[[str], bool] = bool) -> list[StoredRow]:
        rows = dict(self._store.table.rows)
        return await self._each(
            list(rows), lambda key: self._row(key, rows[key]) if wanted(key) else None
        )

    async def files(self) -> list[StoredFile]:
        return await self._each(await self._names(), partial(describe, self._disk, self.folder))

    async def lent(self) -> list[str]:
        names: list[str] = []
        for store in self._others:
            rows = dict(store.table.rows)
            names += await self._each(list(rows), partial(self._borrowed, store, rows))
        return names

    async def has_transcript(self, row: StoredRow) -> bool:
        path = f"{self.folder}/{row.transcript}"
        return await self._disk.run(partial(self._disk.stamp, path)) is not None

    async def used_bytes(self) -> int:
        return sum(await self._each(await self._names(), self._size))

    async def oldest_archive(self) -> int | None:
        def archived_at(name: str) -> int | None:
            return read_name(name).archived_at if name.endswith("Z") else None

        times = await self._each(await self._names(), archived_at)
        return min(times, default=None)

    async def remove(self, files: Sequence[StoredFile], retired: Collection[str]) -> None:
        names = [file.name for file in files]
        if renamed := {name for name in names if name in retired}:
            names += await self._each(await self._names(), partial(_if_deleted, renamed))
        await self._remove(names)

    @abstractmethod
    async def _remove(self, names: list[str]) -> None: ...

    async def _names(self) -> list[str]:
        return await self._disk.run(partial(self._disk.names, self.folder))

    async def _each(self, items: Sequence[A], job: Callable[[A], T | None]) -> list[T]:
        """In slices, so that the loop gets the interpreter back and a shutdown does not wait."""

        def run_slice(start: int) -> list[T | None]:
            return [job(item) for item in items[start : start + _SLICE]]

        results: list[T] = []
        for start in range(0, len(items), _SLICE):
            await trio.lowlevel.checkpoint()
            found = await self._disk.run(partial(run_slice, start))
            results += [result for result in found if result is not None]
        return results

    # The rest runs off the loop.

    def _row(self, key: str, data: bytes) -> StoredRow:
        row = read_row(data)
        # From the bytes, so that a checkpoint in a shape that we do not know keeps its file too.
        named = SESSION_FILE.findall(data) if b'"compactionCheckpoints"' in data else ()
        return StoredRow(
            key,
            data,
            row.session_id,
            row.updated_at,
            not key.startswith(self._key_prefix) or is_protected(key, row, self._main_key),
            transcript_name(key, row),
            tuple(last_part(quoted_text(path)) for _, path in named),
            row.usage_family_session_ids or (),
        )

    def _borrowed(self, store: StoreView, rows: dict[str, bytes], key: str) -> str | None:
        facts = store.table.facts.get(key)
        parent_key = facts and (facts.parent_session_key or facts.spawned_by)
        if not (parent_key and parent_key.startswith(self._key_prefix)):
            return None
        name = transcript_name(key, read_row(rows[key]))
        file = describe(self._disk, os.path.dirname(store.path), name)
        return file.parent if file else None

    def _size(self, name: str) -> int:
        stamp = self._disk.stamp(f"{self.folder}/{name}")
        return stamp.size if stamp else 0


def _if_deleted(transcripts: Collection[str], name: str) -> str | None:
    named = read_name(name)
    return name if named.kind == "deleted" and named.transcript in transcripts else None
