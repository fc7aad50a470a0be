"""A node's connections to the simulated server. All above them is the real backend."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

import psycopg
import trio

from turnkeeper.disk import Disk
from turnkeeper.storage.postgres import candidates, lifecycle, row_cache
from turnkeeper.storage.postgres.connection import Connection
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.schema import DEFAULT_SCHEMA
from turnkeeper.testing.disk import SimulatedDisk
from turnkeeper.testing.machine import Action, Machine, Process
from turnkeeper.testing.postgres.server import Answer, SimulatedServer

URL = "postgresql://127.0.0.1/simulated"
"""No socket is opened."""

_NOTHING = Answer([], 0, None)


@contextmanager
def connecting_to(server: SimulatedServer, machine: Machine) -> Iterator[None]:
    """In this block, a runtime that is given a database gets `server`.

    Its cache holds only a few rows, and maintenance takes a few at a time, as in a large store.
    """
    with (
        patch.object(lifecycle, "Database", lambda _, disk, *__: _Database(server, machine, disk)),
        patch.object(row_cache, "GENERATION_BYTES", 2000),
        patch.object(candidates, "PART_SIZE", 2),
    ):
        yield


class _Database(Database):
    def __init__(self, server: SimulatedServer, machine: Machine, disk: SimulatedDisk) -> None:
        super().__init__(URL, disk, DEFAULT_SCHEMA, URL if server.has_direct_url else None)
        self.node_id = f"node{disk.pid}"
        self._server, self._machine, self._process = server, machine, disk.process

    def connect(self, options: dict[str, Any] | None = None) -> Connection:
        if not (self._process.alive and self._server.is_reachable(self._process.pid)):
            raise self.translated(psycopg.OperationalError("connection refused"))
        return _Connection(self._server, self._machine, self._process, self.disk)


class _Connection(Connection):
    """It plays psycopg's connection too: that is only asked for `broken` and `close`."""

    def __init__(
        self, server: SimulatedServer, machine: Machine, process: Process, disk: Disk
    ) -> None:
        super().__init__(cast("psycopg.Connection[Any]", self))
        self._server, self._machine, self._process = server, machine, process
        self._restarts = server.restarts
        self._sync: bool | None = None
        """Whether the open transaction will sync. `None` if there is none."""
        self.broken = False
        self._disk = disk
        self._notifications: trio.MemoryReceiveChannel[str] | None = None
        self._holds_lock = False

    @property
    def is_idle(self) -> bool:
        return self._sync is None and not self.broken

    def leads_to_a_pooler(self) -> bool:
        return self._server.is_behind_a_pooler

    def prepare_frequent_statements(self) -> None:
        pass

    async def notification(self) -> str:
        assert self._notifications
        try:
            text = await self._notifications.receive()
        except trio.EndOfChannel:
            raise psycopg.OperationalError("the connection was lost") from None
        await self._disk.run(lambda: None)  # It is late, or the node is frozen.
        return text

    def close(self) -> None:
        if self._holds_lock and self._server.is_reachable(self._process.pid):
            self._server.end_direct_session(self._process.pid)
        if self._sync is not None and self._restarts == self._server.restarts:
            self._server.roll_back()
        self._sync = None

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> Answer:
        self._require_connected()
        if statement.startswith("LISTEN"):
            sender, self._notifications = trio.open_memory_channel[str](math.inf)
            self._server.listeners[self._process.pid] = sender
            self._server.channels[self._process.pid] = re.findall(r'LISTEN "?([\w.]+)', statement)
            return _NOTHING
        if "pg_advisory_lock_shared" in statement:
            self._server.lock_holders[parameters[0]], self._holds_lock = self._process, True
        answer, is_alone = _NOTHING, self._sync is None and not statement.startswith("BEGIN")
        if self._sync is None:
            self._server.begin()
            self._sync = True
        if "synchronous_commit = off" in statement or "'synchronous_commit', 'off'" in statement:
            self._sync = False
        if statement == "COMMIT" and self._server.has_written:
            self._step("commit")
            self._commit()
            self._step("sync")  # It has happened, but the node may never learn that.
        elif statement == "COMMIT":
            self._commit()
        elif not statement.startswith("BEGIN"):
            answer = self._server.execute(statement, parameters)
        if is_alone:
            self._commit()
        self.answers += 1
        return answer

    def _commit(self) -> None:
        self._server.commit(sync=bool(self._sync))
        self._sync = None

    def _step(self, action: Action) -> None:
        """An I/O error here is a broken connection."""
        try:
            self._machine.step(self._process, action, "database")
        except OSError:
            self.broken = True
        self._require_connected()

    def _require_connected(self) -> None:
        server, process = self._server, self._process
        is_reachable = process.alive and server.is_reachable(process.pid)
        if self.broken or not is_reachable or self._restarts != server.restarts:
            self.broken = True
            raise psycopg.OperationalError("the connection was lost")
