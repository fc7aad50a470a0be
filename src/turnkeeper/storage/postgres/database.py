"""Connections to PostgreSQL. psycopg's async API needs asyncio, so we use threads."""

import itertools
import math
import os
import re
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from turnkeeper.errors import (
    ConfigError,
    DiskFullError,
    StorageError,
    TurnkeeperError,
    WritesRefusedError,
)
from turnkeeper.storage.files.disk import Disk
from turnkeeper.storage.sql import Rows, Sql

T = TypeVar("T")

THREADS = 6
STATEMENT_SECONDS = 15
"""A connection that has not answered for this long is cut, whatever TCP thinks of it."""

# Connection, resources and shutdown; a frozen transaction; a primary that is now a standby.
_AWAY = ("08", "53", "57", "25P03", "25006")
_DEFAULTS: dict[str, Any] = {
    "application_name": "turnkeeper",
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}
# A frozen node must not keep rows locked; and no setting may acknowledge ahead of the disk.
_SETTINGS = """SELECT set_config('idle_in_transaction_session_timeout', '3s', false),
set_config('default_transaction_isolation', 'read committed', false),
CASE current_setting('synchronous_commit')
WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END"""


class UncertainCommitError(WritesRefusedError):
    """The connection broke during a commit, which may or may not have happened."""


class Connection:
    """See `Sql`."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        self.answer_due = math.inf

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> Rows:
        self.answer_due = time.monotonic() + STATEMENT_SECONDS
        try:
            return psycopg.RawCursor(self.raw).execute(_numbered(statement), parameters or None)
        finally:
            self.answer_due = math.inf

    def cut(self) -> None:
        """From another thread, end the wait for an answer."""
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self.raw.fileno())) as twin,
        ):
            twin.shutdown(socket.SHUT_RDWR)


class Database:
    def __init__(self, url: str, disk: Disk) -> None:
        self._disk = disk
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # Its message may quote the password.
            raise ConfigError("The database's URL is not of the form postgresql://…") from None
        host, name = self._options.get("host", "localhost"), self._options.get("dbname", "")
        self.name = f"postgresql://{host}:{self._options.get('port', 5432)}/{name}"
        """For people to read. It holds no credential."""
        self.is_reachable = True
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._threads = trio.CapacityLimiter(THREADS)

    async def run(self, job: Callable[[Sql], T], *, urgent: bool = False) -> T:
        """Call `job` in a thread, and to its end. Each of its statements commits by itself.

        An `urgent` job does not wait for a thread behind long reads.
        """
        async with nullcontext() if urgent else self._threads:
            return await self._disk.run(partial(self._run, job))

    async def transact(self, job: Callable[[Sql], T], *, urgent: bool = False) -> T:
        return await self.run(partial(_in_transaction, job), urgent=urgent)

    def connect(self) -> Connection:
        """Blocks."""
        try:
            connection = Connection(psycopg.connect(autocommit=True, **self._options))
        except psycopg.Error as error:
            raise self._translated(error) from None
        return connection

    async def cut_silent_connections(self) -> None:
        """Runs until cancelled; cancel it only when no job is left."""
        while True:
            await trio.sleep(1)
            for connection in list(self._busy):
                if time.monotonic() > connection.answer_due:
                    connection.cut()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def _run(self, job: Callable[[Sql], T]) -> T:
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = self.connect(), True
        self._busy.add(connection)
        try:
            if is_new:
                connection.execute(_SETTINGS)
            result = job(connection)
            self.is_reachable = True
            return result
        except psycopg.Error as error:
            raise self._translated(error) from error
        finally:
            self._busy.discard(connection)
            if connection.raw.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                self._idle.append(connection)
            else:
                if connection.raw.broken:
                    self.close()  # The others are likely to be dead too.
                connection.raw.close()

    def _translated(self, error: psycopg.Error) -> TurnkeeperError:
        why = str(error).strip().partition("\n")[0]
        if isinstance(error, psycopg.errors.DiskFull):
            return DiskFullError(f"The disk of {self.name} is full.")
        state = error.sqlstate
        if state.startswith(_AWAY) if state else isinstance(error, psycopg.OperationalError):
            self.is_reachable = False
            return WritesRefusedError(f"The database {self.name} is not available: {why}")
        return StorageError(f"The database {self.name} refused a statement: {why}")


def _in_transaction(job: Callable[[Sql], T], sql: Sql) -> T:
    """After an error the connection is closed, and that rolls back."""
    sql.execute("BEGIN")
    result = job(sql)
    try:
        sql.execute("COMMIT")
    except psycopg.Error as error:
        raise UncertainCommitError(f"The database went away during a commit: {error}") from error
    return result


@lru_cache(maxsize=2048)
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()
