"""The recall index: a cache of the transcripts, in a SQLite file for each session that needs one.

With a file each, no search can reach, wait for or be ranked by another session's text, and
forgetting is removing a file. FTS5 would keep deleted words until it next merged its segments.
"""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import trio

from turnkeeper import jsontext
from turnkeeper.disk import Disk
from turnkeeper.errors import StorageError
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files.passages import Passages
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.lineage import FolderCache, family_files
from turnkeeper.storage.passages import MAX_THREADS, OutdatedError
from turnkeeper.transcript.recall import Hit

logger = logging.getLogger(__name__)

T = TypeVar("T")


_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class _Queue:
    """The tasks that wait for one session's database."""

    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.times_forgotten = 0


class RecallIndex:
    def __init__(self, layout: Layout, disk: Disk) -> None:
        self._layout, self._disk = layout, disk
        self._folder = f"{layout.own}/recall"
        self._names = FolderCache()
        self._queues: WeakValueDictionary[str, _Queue] = WeakValueDictionary()
        self._threads = trio.CapacityLimiter(MAX_THREADS)
        self._closed = False

    async def search(
        self, key: str, row: Row, query: str, around: str | None = None
    ) -> Sequence[Hit]:
        """One answer's worth of hits, best first.

        With `around`, a message's id or a hit's place, it is what was said there, in order.
        """
        if around and (reference := jsontext.well_formed(around).strip()):
            return await self._caught_up(key, row, lambda passages: passages.around(reference))
        return await self._caught_up(key, row, lambda passages: passages.search(query))

    async def update(self, key: str, row: Row) -> None:
        """Index the session's new entries now, so that the next search need not."""
        current = self._layout.transcript(key, row)
        await self._caught_up(key, row, lambda passages: (), unless_missing=current)

    async def forget(self, key: str) -> None:
        """Stop any indexing of the session, and remove its database."""
        queue = self._queues.setdefault(key, _Queue())
        queue.times_forgotten += 1
        async with queue.lock:
            await self._disk.run(partial(self._remove, key))

    def close(self) -> None:
        """Indexing stops at the end of its slice. No database is open between slices."""
        self._closed = True

    async def _caught_up(
        self,
        key: str,
        row: Row,
        ask: Callable[[Passages], Sequence[Hit]],
        unless_missing: str | None = None,
    ) -> Sequence[Hit]:
        queue = self._queues.setdefault(key, _Queue())
        times_forgotten, rebuilt = queue.times_forgotten, False

        def family() -> list[str]:
            paths = family_files(self._disk, self._layout, key, row, self._names)
            return paths if unless_missing is None or unless_missing in paths else []

        def step() -> Sequence[Hit] | None:
            self._disk.make_folder(self._folder)
            try:
                with closing(self._disk.connect(self._path(key))) as database:
                    passages = Passages(self._disk, database)
                    return ask(passages) if passages.catch_up(paths) else None
            except sqlite3.DatabaseError as error:
                if is_damage(error):
                    logger.warning("The recall index of %s is damaged: %s", key, error)
                    raise OutdatedError from error
                raise

        async with queue.lock:
            paths = await self._run(family)
            while paths and not self._closed and queue.times_forgotten == times_forgotten:
                try:
                    if (hits := await self._run(step)) is not None:
                        return hits
                except OutdatedError as error:
                    if rebuilt:
                        raise StorageError(f"Could not rebuild {self._path(key)}.") from error
                    rebuilt = True
                    await self._run(partial(self._remove, key))
        return ()

    async def _run(self, job: Callable[[], T]) -> T:
        async with self._threads:
            return await self._disk.run(job)

    def _path(self, key: str) -> str:
        return f"{self._folder}/{hashlib.sha256(key.encode()).hexdigest()[:32]}.sqlite"

    def _remove(self, key: str) -> None:
        remove_database(self._disk, self._path(key))


def is_damage(error: Exception) -> bool:
    """Whether an error of SQLite's means that an index has to be built again."""
    # An error with no code is Python's own: text that is not UTF-8.
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE


def remove_database(disk: Disk, path: str) -> None:
    paths = [path + suffix for suffix in ("-wal", "-shm", "-journal", "")]
    if existing := [each for each in paths if disk.stamp(each)]:
        for each in existing:
            disk.remove(each)
        disk.sync_folder(os.path.dirname(path))
