"""A pool of connections to PostgreSQL. psycopg's async API needs asyncio, so jobs run in threads.

- A job runs to its end. It is repeated only if an idle connection turns out to be dead at the job's
  first statement.
- A connection goes back to the pool only outside a transaction. After an error in one it is closed,
  which rolls the transaction back.
- A commit whose answer is lost raises `UncertainCommitError`. Any other error changed nothing.
- Behind a pooler, such as PgBouncer, each transaction may get another session of the server. There
  every job is one transaction, which makes its own settings and leaves nothing in the session. Any
  other connection is given the same settings once. Each connection finds out which kind it is.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import psycopg
import trio

from turnkeeper.disk import Disk
from turnkeeper.errors import DiskFullError, StorageError, TurnkeeperError, WritesRefusedError
from turnkeeper.storage.postgres.connection import Connection, name_of, options_of
from turnkeeper.storage.postgres.schema import checked_schema, find_schema, identifier, literal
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
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# No setting of the server's may acknowledge ahead of the disk.
_SETTINGS = """SELECT set_config('search_path', {path}, {local}),
set_config('application_name', 'turnkeeper {node}', {local}),
set_config('idle_in_transaction_session_timeout', '{idle_seconds}s', {local}),
set_config('default_transaction_isolation', 'read committed', {local}),
CASE current_setting('synchronous_commit')
WHEN 'off' THEN set_config('synchronous_commit', 'on', {local}) END"""


class UncertainCommitError(WritesRefusedError):
    """The connection broke during a commit, which may or may not have happened."""


class Database:
    """One node's way to the database at `url`. See `StorageConfig` for the other arguments."""

    def __init__(
        self, url: str, disk: Disk, schema: str | None = None, direct_url: str | None = None
    ) -> None:
        self.disk = disk
        self.node_id = os.urandom(8).hex()
        self._options = options_of(url)
        self.direct_options = options_of(direct_url) if direct_url else None
        self.name = name_of(self._options)
        self.schema = checked_schema(schema) if schema else ""
        """Where the tables are. Unless it is given, the first connection finds out."""
        self.is_pooled = False
        """Whether the latest connection to `url` led to a pooler."""
        self.silence: str | None = None
        """The lease's error, while the database does not even refuse. Jobs that are not urgent
        then fail at once, or each would wait out a time-out of its own, one after another."""
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._threads = trio.CapacityLimiter(THREADS)

    async def run(self, job: Callable[[Sql], T], *, urgent: bool = False) -> T:
        """Call `job` in a thread, and to its end. Its first statement must be safe to repeat.

        Its statements may commit one by one or together. An `urgent` job does not wait behind long
        reads.
        """
        return await self._in_a_thread(partial(self._statement_wise, job), urgent)

    async def transact(
        self, job: Callable[[Sql], T], *, urgent: bool = False, sync: bool = True
    ) -> T:
        """Without `sync`, a crash of the server may undo it, until any later commit with `sync`."""
        whole = partial(self._in_transaction, job, sync, FROZEN_SECONDS)
        return await self._in_a_thread(whole, urgent)

    def connect(self, options: dict[str, Any] | None = None) -> Connection:
        """Open a connection, to `url` unless `options` lead elsewhere.

        Blocks, and raises `StorageError` if the server is too old.
        """
        try:
            raw = psycopg.connect(
                autocommit=True, prepare_threshold=None, **(options or self._options)
            )
        except psycopg.Error as error:
            raise self.translated(error, options) from None
        if (version := raw.info.server_version // 10_000) < OLDEST_VERSION:
            raw.close()
            raise StorageError(
                f"Turnkeeper needs PostgreSQL {OLDEST_VERSION} or later, and {self.name} is "
                f"version {version}."
            )
        return Connection(raw)

    def prepare(self, connection: Connection) -> None:
        """Make a new connection to `url` ready for work. Blocks."""
        self.is_pooled = connection.is_pooled = connection.leads_to_a_pooler()
        self.schema = self.schema or find_schema(connection)
        if not connection.is_pooled:
            connection.execute(self.settings(local=False))
            connection.prepare_frequent_statements()

    def settings(self, *, local: bool, idle_seconds: int = FROZEN_SECONDS) -> str:
        """The statement that makes our settings, for the transaction if `local`."""
        path = literal(f"{identifier(self.schema)}, pg_temp")
        return _SETTINGS.format(
            path=path, node=self.node_id, idle_seconds=idle_seconds, local=local
        )

    @contextmanager
    def watching(self, connection: Connection) -> Iterator[None]:
        """Within the block, `cut_silent_connections` applies to `connection` too."""
        self._busy.add(connection)
        try:
            yield
        finally:
            self._busy.discard(connection)

    def cut_silent_connections(self, seconds: float = STATEMENT_SECONDS) -> None:
        for connection in list(self._busy):
            if time.monotonic() > connection.asked_at + seconds:
                connection.cut()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def translated(
        self, error: psycopg.Error, options: dict[str, Any] | None = None
    ) -> TurnkeeperError:
        name = name_of(options) if options else self.name
        why = str(error).strip().partition("\n")[0]  # Later lines may quote what was stored.
        if isinstance(error, psycopg.errors.DiskFull):
            return DiskFullError(f"The disk of {name} is full.")
        state = error.sqlstate
        if state.startswith(_AWAY) if state else isinstance(error, psycopg.OperationalError):
            return WritesRefusedError(f"The database {name} is not available: {why}")
        return StorageError(f"The database {name} refused a statement: {why}")

    async def _in_a_thread(self, job: Callable[[Connection], T], urgent: bool) -> T:
        async with nullcontext() if urgent else self._threads:
            if self.silence and not urgent:
                raise WritesRefusedError(self.silence)
            return await self.disk.run(partial(self._run, job))

    def _run(self, job: Callable[[Connection], T]) -> T:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        self._busy.add(connection)
        earlier_answers = connection.answers
        is_ready = bool(earlier_answers)
        try:
            if not is_ready:
                self.prepare(connection)
                is_ready = True
            return job(connection)
        except psycopg.Error as error:
            died_while_idle = 0 < earlier_answers == connection.answers and connection.raw.broken
            if connection.was_cut or not died_while_idle:
                raise self.translated(error) from None
        finally:
            self._put_back(connection, is_ready)
        return self._run(job)

    def _put_back(self, connection: Connection, is_ready: bool) -> None:
        self._busy.discard(connection)
        if is_ready and connection.is_idle and not connection.was_cut:
            self._idle.append(connection)
            return
        if connection.raw.broken:
            self.close()  # The others are likely to be dead too.
        connection.raw.close()

    def _statement_wise(self, job: Callable[[Sql], T], sql: Connection) -> T:
        if not sql.is_pooled:
            return job(sql)
        # A reader may take a while to parse what it has fetched.
        return self._in_transaction(job, True, 10 * FROZEN_SECONDS, sql)

    def _in_transaction(
        self, job: Callable[[Sql], T], sync: bool, idle_seconds: int, sql: Connection
    ) -> T:
        """After an error the connection is closed, and that rolls back."""
        begin = "BEGIN"
        if sql.is_pooled:
            begin = f"{_BEGIN}; {self.settings(local=True, idle_seconds=idle_seconds)}"
        sql.execute(begin if sync else f"{begin}; SET LOCAL synchronous_commit = off")
        result = job(sql)
        try:
            sql.execute("COMMIT")
        except psycopg.Error:
            why = f"The database {self.name} went away during a commit, which may have happened."
            raise UncertainCommitError(why) from None
        return result
