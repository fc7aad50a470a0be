"""The simulated server: one SQLite database in memory, which every node's statements run on.

- A node's job runs to its end without a checkpoint, so transactions never overlap. Races inside
  the server, such as for row locks, are left to the tests that use a real one.
- A commit without `synchronous_commit` is seen by all, and is lost in a crash until a later commit
  syncs. SQLite's own transaction holds what is unsynced, and a node's is a savepoint within it.
- Notifications go out at the commit, to the nodes that are listening then.
- A session's advisory lock goes when its connection closes, its process dies or the server crashes.
  It stays when the node is cut off or frozen, since the server hears nothing of that.
"""

import json
import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

import trio

from turnkeeper.testing.machine import Process
from turnkeeper.testing.postgres.dialect import for_sqlite, schema

_EPOCH_SECONDS = 1_000_000
_UNLOGGED = ("peer_mail", "peer_subscriptions")
_NO_EFFECT = ("set_config", "pg_advisory_xact_lock", "pg_advisory_lock_shared")


class Answer(NamedTuple):
    """See `Cursor`."""

    rows: list[Any]
    rowcount: int
    description: Any

    def fetchone(self) -> Any:
        return self.rows[0] if self.rows else None

    def fetchall(self) -> list[Any]:
        return self.rows


class SimulatedServer:
    def __init__(self) -> None:
        self.restarts = 0
        self.is_behind_a_pooler = self.has_direct_url = False
        self.listeners: dict[int, trio.MemorySendChannel[str]] = {}
        """By process id."""
        self.channels: dict[int, list[str]] = {}
        """Those that each process listens to."""
        self.lock_holders: dict[str, Process] = {}
        """The advisory locks of sessions. A lock is the id of its node, which is not hashed."""
        self._started_at = 0.0
        self.transcripts: dict[str, bytes] = {}
        """What no crash can take, by the path that each would have in a state directory."""
        self._away_until = defaultdict[int | None, float](lambda: -math.inf)
        self._changes_before = 0
        self._items: list[object] = []
        self._notifications: list[tuple[str, str]] = []
        self._transcripts_changed = False
        self._sqlite = sqlite3.connect(":memory:", isolation_level=None)
        self._sqlite.deserialize(_empty_database())
        self._add_functions()
        self._sqlite.execute("BEGIN")

    def close(self) -> None:
        self._sqlite.close()

    # Faults

    def crash(self, seconds: float) -> None:
        """Lose what is not synced and the unlogged tables, and be away for this long."""
        for statement in ("ROLLBACK", *(f"DELETE FROM {table}" for table in _UNLOGGED), "BEGIN"):
            self._sqlite.execute(statement)
        self.restarts += 1
        self._started_at = _EPOCH_SECONDS + trio.current_time() + self.restarts / 1e6
        self.lock_holders.clear()
        self.cut_off(None, seconds)

    def cut_off(self, pid: int | None, seconds: float) -> None:
        """Refuse the connections of one process, or of all."""
        self._away_until[pid] = max(self._away_until[pid], trio.current_time() + seconds)
        for listener in [each for each in self.listeners if pid in (None, each)]:
            self.listeners.pop(listener).close()

    def end_direct_session(self, pid: int) -> None:
        """Break only the connection on which a process listens and holds its lock."""
        if listener := self.listeners.pop(pid, None):
            listener.close()
        self.lock_holders = {k: each for k, each in self.lock_holders.items() if each.pid != pid}

    def is_reachable(self, pid: int) -> bool:
        return trio.current_time() >= max(self._away_until[None], self._away_until[pid])

    # Transactions

    def begin(self) -> None:
        self._sqlite.execute("SAVEPOINT node")
        self._changes_before, self._notifications = self._sqlite.total_changes, []

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> Answer:
        self._items.clear()
        values = [self._array(each) if isinstance(each, list) else each for each in parameters]
        cursor = self._sqlite.execute(for_sqlite(statement), values)
        self._transcripts_changed |= _changes_transcripts(statement)
        return Answer(cursor.fetchall(), cursor.rowcount, cursor.description)

    @property
    def has_written(self) -> bool:
        return self._sqlite.total_changes != self._changes_before

    def commit(self, *, sync: bool) -> None:
        """As in PostgreSQL, a transaction that wrote nothing syncs nothing."""
        self._sqlite.execute("RELEASE node")
        if sync and self.has_written:
            self._sqlite.execute("COMMIT")
            self._sqlite.execute("BEGIN")
            if self._transcripts_changed:
                self.transcripts, self._transcripts_changed = self._read_transcripts(), False
        for channel, text in self._notifications:
            for pid, listener in self.listeners.items():
                if channel in self.channels[pid]:
                    listener.send_nowait(text)

    def roll_back(self) -> None:
        self._sqlite.execute("ROLLBACK TO node")
        self._sqlite.execute("RELEASE node")

    # For checks

    def select(self, statement: str) -> list[Any]:
        return self._sqlite.execute(statement).fetchall()

    def _read_transcripts(self) -> dict[str, bytes]:
        pieces = defaultdict[str, list[bytes]](list)
        for path, data in self.select(
            """SELECT folder || '/' || name, data FROM transcripts JOIN pieces ON transcript = id
            ORDER BY folder, name, start"""
        ):
            pieces[path].append(data)
        return {path: b"".join(data) for path, data in pieces.items()}

    def _array(self, items: list[object]) -> str:
        first = len(self._items)
        self._items += items
        return json.dumps([*range(first, len(self._items))])

    def _add_functions(self) -> None:
        def now() -> float:
            return _EPOCH_SECONDS + trio.current_time()

        functions: dict[str, Callable[..., Any]] = {
            "now": now,
            "clock_timestamp": now,
            "current_setting": lambda name: "on",
            "item": self._items.__getitem__,
            "starts_with": str.startswith,
            "has_all": lambda words, wanted: {*wanted.split()} <= {*words.split()},
            "pg_notify": lambda channel, text: self._notifications.append((channel, text)),
            "pg_postmaster_start_time": lambda: self._started_at,
            "current_schema": lambda: "turnkeeper",
            "hashtextextended": lambda text, seed: text,
            "pg_try_advisory_xact_lock": lambda lock: (
                not (lock in self.lock_holders and self.lock_holders[lock].alive)
            ),
            **dict.fromkeys(_NO_EFFECT, lambda *arguments: True),
        }
        for name, function in functions.items():
            self._sqlite.create_function(name, -1, function)
        self._sqlite.create_aggregate("join_bytes", 2, _JoinedBytes)  # type: ignore[arg-type]


class _JoinedBytes:
    def __init__(self) -> None:
        self._parts: list[tuple[int, bytes]] = []

    def step(self, place: int, data: bytes) -> None:
        self._parts.append((place, data))

    def finalize(self) -> bytes:
        return b"".join(data for _, data in sorted(self._parts))


@cache
def _empty_database() -> bytes:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(schema())
        return database.serialize()


@cache
def _changes_transcripts(statement: str) -> bool:
    return not statement.startswith("SELECT") and (
        "transcripts" in statement or "pieces" in statement
    )
