"""Real SQLite on a simulated file. A commit is atomic, and durable once it has happened."""

import errno
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any, Literal

from turnkeeper.testing.files import File
from turnkeeper.testing.machine import Action, Machine, Process


class SimulatedDatabase(sqlite3.Connection):
    """Works on a copy in memory, and writes the whole copy to the file at each commit."""

    def __init__(self, machine: Machine, process: Process, path: str, file: File) -> None:
        super().__init__(":memory:")
        self._machine, self._process, self._path, self._file = machine, process, path, file
        super().execute("PRAGMA user_version = 0")  # With no page, it cannot be serialised.
        self._image: bytes | None = self.serialize()
        self._empty = self._image

    def execute(self, statement: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return self._run(super().execute, statement, parameters)

    def executemany(self, statement: str, parameters: Iterable[Any], /) -> sqlite3.Cursor:
        return self._run(super().executemany, statement, parameters)

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        return self._run(super().executescript, script)

    def commit(self) -> None:
        if self.in_transaction:
            super().commit()
            self._save()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> Literal[False]:
        if kind:
            self.rollback()
        else:
            self.commit()
        return False

    def _run(self, method: Callable[..., sqlite3.Cursor], sql: str, *rest: Any) -> sqlite3.Cursor:
        self._process.require_alive()
        if not self.in_transaction and self._image is not (saved := self._file.data or self._empty):
            self.deserialize(saved)
            self._image = saved
        cursor = method(sql, *rest)
        if not self.in_transaction and not sql.startswith("SELECT"):
            self._save()
        return cursor

    def _save(self) -> None:
        if (image := self.serialize()) == self._image:
            return
        self._image = None  # If the step fails, the next statement starts from the file again.
        self._step("commit", "IOERR_WRITE")
        self._machine.files.change(self._file, image)
        self._machine.files.sync(self._file)
        self._image = image
        self._step("sync", "IOERR_FSYNC")  # It has happened, but the caller may never learn that.

    def _step(self, action: Action, failure: str) -> None:
        try:
            self._machine.step(self._process, action, self._path, grows=action == "commit")
        except OSError as cause:
            error = sqlite3.OperationalError(cause.strerror)
            error.sqlite_errorname = f"SQLITE_{'FULL' if cause.errno == errno.ENOSPC else failure}"
            error.sqlite_errorcode = getattr(sqlite3, error.sqlite_errorname)
            raise error from cause
