"""One connection to PostgreSQL, and where it leads. All that is not `async` blocks."""

import itertools
import math
import os
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from turnkeeper.errors import ConfigError
from turnkeeper.storage.sql.connection import Cursor

_DEFAULTS = {
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
    "application_name": "turnkeeper",
}
_USES_BEFORE_PREPARING = 5
_PORTS = re.compile(r"[\d,]*")
_NOT_A_URL = (
    "The database's URL is not of the form postgresql://user:password@host:port/name. "
    "In a password, write @ as %40, / as %2F and % as %25."
)


class Connection:
    """See `Sql`."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        self.asked_at = math.inf
        """Of the statement that is waiting for its answer."""
        self.answers = 0
        self.was_cut = False
        self.is_pooled = False

    @property
    def is_idle(self) -> bool:
        return self.raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> Cursor:
        self.asked_at = time.monotonic()
        try:
            cursor = psycopg.RawCursor(self.raw)
            if parameters:
                cursor.execute(_numbered(statement), parameters, binary=True)
            else:
                cursor.execute(statement.encode())
        finally:
            self.asked_at = math.inf
        self.answers += 1
        return cursor

    def leads_to_a_pooler(self) -> bool:
        """A pooler has no one server process to name at login, so it makes a number up."""
        (process,) = self.execute("SELECT pg_backend_pid()").fetchone()
        return bool(process != self.raw.info.backend_pid)

    @property
    def has_own_search_path(self) -> bool:
        """Whether the URL or `PGOPTIONS` sets one."""
        return "search_path" in self.raw.info.options

    def prepare_frequent_statements(self) -> None:
        """Only for a connection that keeps its session, since the server holds them there."""
        self.raw.prepare_threshold = _USES_BEFORE_PREPARING

    async def notification(self) -> str:
        """Wait for the next one. Raises `psycopg.Error` when the connection breaks."""
        wire = self.raw.pgconn
        while not (heard := wire.notifies()):
            await trio.lowlevel.wait_readable(wire.socket)
            wire.consume_input()
        return heard.extra.decode()

    def cut(self) -> None:
        """From another thread, end the wait for an answer."""
        self.was_cut = True
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self.raw.fileno())) as twin,
        ):
            twin.shutdown(socket.SHUT_RDWR)


def options_of(url: str) -> dict[str, Any]:
    """No error quotes the URL, or a part of it that may be the end of a password."""
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise ConfigError(_NOT_A_URL) from None
    host, port, name = (str(options.get(part, "")) for part in ("host", "port", "dbname"))
    if "@" in name or ("@" in host and not host.startswith("/")) or not _PORTS.fullmatch(port):
        raise ConfigError(_NOT_A_URL)
    return {**_DEFAULTS, **options, "client_encoding": "UTF8"}


def name_of(options: dict[str, Any]) -> str:
    """For people to read. It holds no credential."""
    host, port = options.get("host", "localhost"), options.get("port", 5432)
    return f"postgresql://{host}:{port}/{options.get('dbname', '')}"


@lru_cache(maxsize=2048)
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()
