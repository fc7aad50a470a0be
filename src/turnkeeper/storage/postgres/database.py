"""A pool of connections to PostgreSQL. psycopg's async API needs asyncio, so jobs run in threads.

- A job runs to its end. It is repeated only if an idle connection turns out to be dead at the job's
  first statement.
- A connection goes back to the pool only outside a transaction. After an error in one it is closed,
  which rolls the transaction back.
- A commit whose answer is lost raises `UncertainCommitError`. Any other error changed nothing.
"""

import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import TypeVar

import psycopg
import trio

from turnkeeper.disk import Disk
from turnkeeper.errors import DiskFullError, StorageError, TurnkeeperError, WritesRefusedError
from turnkeeper.storage.postgres.connection import Connection, name_of, options_of
from turnkeeper.storage.sql.connection import Sql

T = TypeVar("T")

OLDEST_VERSION = 13
"""The first with `pg_current_xact_id`."""
THREADS = 6
STATEMENT_SECONDS = 30
"""A connection that has not answered for this long is cut, whatever TCP thinks of it."""
FROZEN_SECONDS = 3
"""The server ends a transaction whose node has said nothing for this long, and frees its locks."""

# Connection, resources and shutdown; a frozen transaction; a primary that is now a standby.
_AWAY = ("08", "53", "57", "25P03", "25006")
# No setting of the server's may acknowledge ahead of the disk.
_SETTINGS = f"""SELECT
set_config('idle_in_transaction_session_timeout', '{FROZEN_SECONDS}s', false),
set_config('default_transaction_isolation', 'read committed', false),
CASE current_setting('synchronous_commit')
WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END"""


class UncertainCommitError(WritesRefusedError):
    """The connection broke during a commit, which may or may not have happened."""


class Database:
    def __init__(self, url: str, disk: Disk) -> None:
        self.disk = disk
        self.node_id = os.urandom(8).hex()
        self._options = options_of(url)
        self._options["application_name"] = f"turnkeeper {self.node_id}"
        self.name = name_of(self._options)
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._threads = trio.CapacityLimiter(THREADS)

    async def run(self, job: Callable[[Sql], T], *, urgent: bool = False) -> T:
        """Call `job` in a thread, and to its end. Its first statement must be safe to repeat.

        Each statement commits by itself. An `urgent` job does not wait behind long reads.
        """
        async with nullcontext() if urgent else self._threads:
            return await self.disk.run(partial(self._run, job))

    async def transact(
        self, job: Callable[[Sql], T], *, urgent: bool = False, sync: bool = True
    ) -> T:
        """Without `sync`, a crash of the server may undo it, until any later commit with `sync`."""
        return await self.run(partial(self._in_transaction, job, sync), urgent=urgent)

    async def listen(self, channel: str, on_notification: Callable[[str], None]) -> None:
        """Pass on each notification of `channel`. Returns when its connection breaks."""
        connection = await self.disk.run(self.connect)
        wire = connection.raw.pgconn
        with closing(connection.raw), suppress(psycopg.Error):
            wire.send_query(f"LISTEN {channel}".encode())
            while True:
                await trio.lowlevel.wait_readable(wire.socket)
                wire.consume_input()
                while not wire.is_busy() and wire.get_result():
                    pass
                while heard := wire.notifies():
                    on_notification(heard.extra.decode())

    def connect(self) -> Connection:
        """Open a connection. Blocks, and raises `StorageError` if the server is too old."""
        try:
            raw = psycopg.connect(autocommit=True, **self._options)
        except psycopg.Error as error:
            raise self.translated(error) from None
        if (version := raw.info.server_version // 10_000) < OLDEST_VERSION:
            raw.close()
            raise StorageError(
                f"Turnkeeper needs PostgreSQL {OLDEST_VERSION} or later, and {self.name} is "
                f"version {version}."
            )
        return Connection(raw)

    def cut_silent_connections(self, seconds: float = STATEMENT_SECONDS) -> None:
        for connection in list(self._busy):
            if time.monotonic() > connection.asked_at + seconds:
                connection.cut()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def translated(self, error: psycopg.Error) -> TurnkeeperError:
        why = str(error).strip().partition("\n")[0]  # Later lines may quote what was stored.
        if isinstance(error, psycopg.errors.DiskFull):
            return DiskFullError(f"The disk of {self.name} is full.")
        state = error.sqlstate
        if state.startswith(_AWAY) if state else isinstance(error, psycopg.OperationalError):
            return WritesRefusedError(f"The database {self.name} is not available: {why}")
        return StorageError(f"The database {self.name} refused a statement: {why}")

    def _run(self, job: Callable[[Sql], T]) -> T:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        self._busy.add(connection)
        earlier_answers = connection.answers
        try:
            if not earlier_answers:
                connection.execute(_SETTINGS)
            return job(connection)
        except psycopg.Error as error:
            died_while_idle = 0 < earlier_answers == connection.answers and connection.raw.broken
            if connection.was_cut or not died_while_idle:
                raise self.translated(error) from None
        finally:
            self._put_back(connection)
        return self._run(job)

    def _put_back(self, connection: Connection) -> None:
        self._busy.discard(connection)
        if connection.answers and connection.is_idle and not connection.was_cut:
            self._idle.append(connection)
            return
        if connection.raw.broken:
            self.close()  # The others are likely to be dead too.
        connection.raw.close()

    def _in_transaction(self, job: Callable[[Sql], T], sync: bool, sql: Sql) -> T:
        """After an error the connection is closed, and that rolls back."""
        sql.execute("BEGIN" if sync else "BEGIN; SET LOCAL synchronous_commit = off")
        result = job(sql)
        try:
            sql.execute("COMMIT")
        except psycopg.Error:
            why = f"The database {self.name} went away during a commit, which may have happened."
            raise UncertainCommitError(why) from None
        return result
