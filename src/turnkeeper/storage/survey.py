"""One store's rows and files for maintenance: what a survey is on every backend."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TypeVar

import trio

from turnkeeper.disk import FileReader
from turnkeeper.sessions.inventory import Inventory, StoredFile, StoredRow
from turnkeeper.sessions.limits import Limits, is_protected
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.kinds import (
    SESSION_FILE,
    describe,
    last_part,
    quoted_text,
    read_name,
)
from turnkeeper.storage.format.layout import transcript_name
from turnkeeper.storage.format.patches import read_facts, read_row

A = TypeVar("A")
T = TypeVar("T")

_SLICE = 250


def stored_row(key: str, data: bytes, row: Row, *, protected: bool) -> StoredRow:
    """`row` is `data`, decoded."""
    # From the bytes, so that a checkpoint in a shape that we do not know keeps its file too.
    named = SESSION_FILE.findall(data) if b'"compactionCheckpoints"' in data else ()
    return StoredRow(
        key,
        data,
        row.session_id,
        row.updated_at,
        protected,
        transcript_name(key, row),
        tuple(last_part(quoted_text(path)) for _, path in named),
        row.usage_family_session_ids or (),
    )


class FolderSurvey(ABC):
    """See `Survey`. Only `remove` changes anything."""

    def __init__(self, disk: FileReader, path: str, main_key: str, key_prefix: str) -> None:
        """The transcripts are beside the store's `path`.

        A key without the prefix is in a form that no actor answers to, so its row is kept.
        """
        self._disk, self._main_key, self._key_prefix = disk, main_key, key_prefix
        self.location, self.folder = path, os.path.dirname(path)

    async def off_loop(self, job: Callable[[], T]) -> T:
        return await self._disk.run(job)

    @abstractmethod
    async def rows(self, wanted: Callable[[str], bool] = bool) -> list[StoredRow]:
        """Every row, or the rows whose keys are `wanted`."""

    @abstractmethod
    async def files(self) -> list[StoredFile]: ...

    @abstractmethod
    async def lent(self) -> list[str]:
        """The transcripts that other agents' sessions were forked from."""

    async def due(self, limits: Limits, occasion: Occasion, with_files: bool) -> Inventory:
        if with_files:
            return Inventory(await self.rows(), await self.files(), await self.lent())
        return Inventory(await self.rows(limits.applies_to))

    async def has_transcript(self, row: StoredRow) -> bool:
        path = f"{self.folder}/{row.transcript}"
        return await self._disk.run(partial(self._disk.stamp, path)) is not None

    async def remove(self, files: Sequence[StoredFile], retired: Collection[str]) -> None:
        names = [file.name for file in files]
        if renamed := {name for name in names if name in retired}:
            names += await self._each(
                await self._names_like(renamed), partial(_if_deleted, renamed)
            )
        await self._remove(names)

    @abstractmethod
    async def _remove(self, names: list[str]) -> None: ...

    async def _names(self) -> list[str]:
        return await self._disk.run(partial(self._disk.names, self.folder))

    async def _names_like(self, transcripts: Collection[str]) -> list[str]:
        """At least the names of these transcripts' archives."""
        return await self._names()

    async def _stored_rows(
        self, rows: Mapping[str, bytes], wanted: Callable[[str], bool] = bool
    ) -> list[StoredRow]:
        return await self._each(
            list(rows), lambda key: self._row(key, rows[key]) if wanted(key) else None
        )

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
        is_kept = not key.startswith(self._key_prefix) or is_protected(key, row, self._main_key)
        return stored_row(key, data, row, protected=is_kept)

    def _borrowed(self, folder: str, key: str, data: bytes) -> str | None:
        """The transcript here that another agent's session, in `folder`, was forked from."""
        facts = read_facts(data)
        if not (facts.parent_session_key or facts.spawned_by or "").startswith(self._key_prefix):
            return None
        file = describe(self._disk, folder, transcript_name(key, read_row(data)))
        return file.parent if file else None


def _if_deleted(transcripts: Collection[str], name: str) -> str | None:
    named = read_name(name)
    return name if named.kind == "deleted" and named.transcript in transcripts else None
