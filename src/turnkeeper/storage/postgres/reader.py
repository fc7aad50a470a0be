"""Transcripts in the database, read as if they were files, so that one reader serves both."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from turnkeeper.storage.files.disk import Mode, Stamp
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.sql import Sql

T = TypeVar("T")

_FIND = """SELECT id, coalesce(start + length(data), 0), coalesce(written_at, 0) FROM transcripts
LEFT JOIN LATERAL (SELECT * FROM pieces WHERE transcript = id ORDER BY start DESC LIMIT 1) AS last
ON true WHERE agent_id = ? AND name = ?"""
_READ = """SELECT start, data FROM pieces WHERE transcript = ? AND start < ?
AND start >= (SELECT max(start) FROM pieces WHERE transcript = ? AND start <= ?) ORDER BY start"""


class _Job(threading.local):
    sql: Sql
    files: list[tuple[str, Stamp]]


class PieceReader:
    """See `Reader`. A path is one of a `Layout`; only its agent and its name count."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._job = _Job()

    @property
    def sql(self) -> Sql:
        """The connection of the job that this thread is running."""
        return self._job.sql

    async def run(self, job: Callable[[], T]) -> T:
        def with_connection(sql: Sql) -> T:
            self._job.sql, self._job.files = sql, []
            return job()

        return await self._database.run(with_connection)

    @contextmanager
    def opened(self, path: str, mode: Mode) -> Iterator[int]:
        if not (found := self._find(path)):
            raise FileNotFoundError(errno.ENOENT, "No such transcript", path)
        self._job.files.append(found)
        yield len(self._job.files) - 1

    def stamp(self, file: str | int) -> Stamp | None:
        found = self._job.files[file] if isinstance(file, int) else self._find(file)
        return found[1] if found else None

    def read_at(self, fd: int, offset: int, count: int) -> bytes:
        transcript, _ = self._job.files[fd]
        pieces = self.sql.execute(
            _READ, (transcript, offset + count, transcript, offset)
        ).fetchall()
        skipped = offset - pieces[0][0] if pieces else 0
        return b"".join([data for _, data in pieces])[skipped : skipped + count]

    def names(self, folder: str) -> list[str]:
        statement = "SELECT name FROM transcripts WHERE agent_id = ?"
        found = self.sql.execute(statement, (folder.rsplit("/", 2)[1],)).fetchall()
        return sorted(name for (name,) in found)

    def _find(self, path: str) -> tuple[str, Stamp] | None:
        _, agent_id, _, name = path.rsplit("/", 3)
        if not (found := self.sql.execute(_FIND, (agent_id, name)).fetchone()):
            return None
        transcript, size, written_at = found
        return transcript, Stamp(hash(transcript), size, written_at * 1_000_000)
