"""Transcripts in the database, read as if they were files, so that one reader serves both."""

import errno
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from turnkeeper.disk import Mode, Stamp
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.row_queries import range_of
from turnkeeper.storage.sql.connection import Sql, storable

T = TypeVar("T")

WITH_LAST_PIECE = """transcripts LEFT JOIN LATERAL
(SELECT * FROM pieces WHERE transcript = id ORDER BY start DESC LIMIT 1) AS last ON true"""
_FIND = f"""SELECT name, id, coalesce(start + length(data), 0), coalesce(written_at, 0)
FROM {WITH_LAST_PIECE} WHERE folder = ? AND name """
_READ = """SELECT start, data FROM pieces WHERE transcript = ? AND start < ?
AND start >= (SELECT max(start) FROM pieces WHERE transcript = ? AND start <= ?) ORDER BY start"""
# Only older versions of OpenClaw began a name with a time.
_NAMED = """SELECT name FROM transcripts WHERE folder = ? AND name >= ? AND name < ?
UNION SELECT name FROM transcripts WHERE folder = ? AND name LIKE '____-__-__T%'
AND strpos(name, ?) > 0"""
_OPENINGS = """SELECT transcript, string_agg(substr(data, 1, (? - start)::int), '' ORDER BY start)
FROM pieces WHERE transcript = ANY(?) AND start < ? GROUP BY transcript"""


class _Job(threading.local):
    sql: Sql
    stamps: dict[str | int, Stamp | None]
    """By path and by id. Within one job a transcript does not grow."""
    openings: dict[int, bytes]


class ChunkReader:
    """See `FileReader`. A path is one of the `Layout`, and a descriptor is a transcript's id."""

    def __init__(self, database: Database, layout: Layout) -> None:
        self._database, self._root = database, f"{layout.state_dir}/"
        self._job = _Job()

    @property
    def sql(self) -> Sql:
        """The connection of the job that this thread is running."""
        return self._job.sql

    async def run(self, job: Callable[[], T]) -> T:
        return await self._database.run(partial(self.using, job))

    async def transact(self, job: Callable[[], T]) -> T:
        return await self._database.transact(partial(self.using, job))

    def using(self, job: Callable[[], T], sql: Sql) -> T:
        self._job.sql, self._job.stamps, self._job.openings = sql, {}, {}
        return job()

    def stored_as(self, path: str) -> str:
        """The same on every node, wherever its state directory is."""
        return path.removeprefix(self._root)

    def path_of(self, stored: str) -> str:
        """The reverse of `stored_as`."""
        return self._root + stored

    @contextmanager
    def opened(self, path: str, mode: Mode) -> Iterator[int]:
        if not (stamp := self.stamp(path)):
            raise FileNotFoundError(errno.ENOENT, "No such transcript", path)
        yield stamp.inode

    def stamp(self, file: str | int) -> Stamp | None:
        if isinstance(file, str) and file not in self._job.stamps:
            folder, _, name = file.rpartition("/")
            self._find(folder, "= ?", name)
        return self._job.stamps.setdefault(file, None)

    def read_at(self, fd: int, offset: int, count: int) -> bytes:
        stamp, opening = self._job.stamps[fd], self._job.openings.get(fd, b"")
        end = min(offset + count, stamp.size if stamp else 0)
        if end <= max(len(opening), offset):
            return opening[offset:end]
        pieces = self.sql.execute(_READ, (fd, end, fd, offset)).fetchall()
        first = pieces[0][0] if pieces else offset
        return b"".join([data for _, data in pieces])[offset - first : end - first]

    def names(self, folder: str) -> list[str]:
        statement = "SELECT name FROM transcripts WHERE folder = ?"
        found = self.sql.execute(statement, (self.stored_as(folder),)).fetchall()
        return sorted(name for (name,) in found)

    def names_with(self, folder: str, session_id: str) -> list[str]:
        """See `NameIndex`."""
        stored, stem = self.stored_as(folder), storable(session_id)
        found = self.sql.execute(_NAMED, (stored, *range_of(stem), stored, stem)).fetchall()
        return sorted(name for (name,) in found)

    def read_ahead(self, folder: str, names: Sequence[str], count: int) -> None:
        """Fetch how these transcripts begin in two statements, and not in two for each."""
        ids = self._find(folder, "= ANY(?)", list(names))
        if count:
            self._job.openings |= self.sql.execute(_OPENINGS, (count, ids, count)).fetchall()

    def _find(self, folder: str, test: str, wanted: object) -> list[int]:
        found = self.sql.execute(_FIND + test, (self.stored_as(folder), wanted)).fetchall()
        for name, transcript, size, written_at in found:
            stamp = Stamp(transcript, size, written_at * 1_000_000)
            self._job.stamps[f"{folder}/{name}"] = self._job.stamps[transcript] = stamp
        return [transcript for _, transcript, _, _ in found]
