"""Reading OpenClaw's SQLite files while its gateway writes to them. All of this blocks.

A `Snapshot` is one read transaction, so rows and transcripts are from the same instant. It writes
nothing but SQLite's `-shm` file, in which every reader of a database in use has to register.
"""

import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from turnkeeper import jsontext
from turnkeeper.disk import Disk

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNREADABLE = (sqlite3.Error, OSError, msgspec.MsgspecError, zstd.ZstdError)
"""What reading a damaged database or archive can raise."""

NEWEST_SCHEMA = 23
"""That of OpenClaw 2026.9.6."""


class Snapshot:
    """A database as it was at one instant."""

    def __init__(self, disk: Disk, path: Path, connection: sqlite3.Connection) -> None:
        self.path, self._disk, self._connection = path, disk, connection
        # A database with no log is read without locks, so a writer that comes later is unseen.
        self._unlocked_at = None if disk.stamp(f"{path}-wal") else disk.stamp(str(path))
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("BEGIN")
        names = self.query("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in names}

    def query(self, statement: str, *values: object) -> list[Any]:
        rows = self._connection.execute(statement, values).fetchall()
        if self._unlocked_at and self._disk.stamp(str(self.path)) != self._unlocked_at:
            raise sqlite3.OperationalError("OpenClaw started meanwhile; import again")
        return rows

    def select(self, columns: str, table: str, rest: str = "", *values: object) -> list[Any]:
        """No rows if there is no such table: each release has its own set of them."""
        if table not in self.tables:
            return []
        return self.query(f"SELECT {columns} FROM {table} {rest}", *values)


@contextmanager
def open_snapshot(disk: Disk, path: Path) -> Iterator[Snapshot]:
    """Raises one of `UNREADABLE`."""
    with closing(disk.connect(str(path), read_only=True)) as connection:
        yield Snapshot(disk, path, connection)


class Window(NamedTuple):
    """One of the transcripts that a session has had."""

    session_id: str
    created_at: int


class Archive(NamedTuple):
    """A transcript that OpenClaw has packed away, after a delete or to save room."""

    name: str
    session_id: str
    reason: str
    created_at: int


class _ColdEvent(msgspec.Struct):
    event_json: str = ""


class _ColdRecord(msgspec.Struct):
    kind: str
    row: _ColdEvent = msgspec.field(default_factory=_ColdEvent)


_COLD_RECORD = msgspec.json.Decoder(_ColdRecord)


class SessionTables:
    """The sessions in an agent's database. Only their names are held; texts are read on demand."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        [(self.schema,)] = snapshot.query("PRAGMA user_version")
        self.current_ids: dict[str, str] = dict(
            snapshot.query("SELECT session_key, current_session_id FROM session_nodes")
        )
        self.windows = defaultdict[str, list[Window]](list)
        """By session key, oldest first."""
        for key, *window in snapshot.select(
            "session_key, session_id, created_at", "session_windows", "ORDER BY created_at, rowid"
        ):
            self.windows[key].append(Window(*window))
        self.archives = defaultdict[str, list[Archive]](list)
        """By session key, oldest first."""
        for key, *archive in snapshot.select(
            "session_key, archive_name, session_id, reason, created_at",
            "session_transcript_archives",
            "ORDER BY created_at",
        ):
            self.archives[key].append(Archive(*archive))
        columns = {column[1] for column in snapshot.query("PRAGMA table_info(transcript_events)")}
        self._packed_column = "event_zstd" if "event_zstd" in columns else "NULL"

    def keys(self) -> list[str]:
        """Those of deleted sessions too, if a transcript is left."""
        return sorted({*self.current_ids, *self.windows, *self.archives})

    def row(self, key: str) -> str | None:
        """The session's row as JSON; `None` for a session that was deleted."""
        found = self._snapshot.select("entry_json", "session_nodes", "WHERE session_key = ?", key)
        # A deleted session whose transcripts are kept has an empty row.
        return found[0][0] if found and found[0][0] != "{}" else None

    def lines(self, session_id: str) -> list[bytes]:
        """A transcript's header and entries, whether plain, compressed or in cold storage."""
        events = self._snapshot.select(
            f"event_json, {self._packed_column}",
            "transcript_events",
            "WHERE session_id = ? ORDER BY seq",
            session_id,
        )
        lines = [unpacked(packed) if text is None else text.encode() for text, packed in events]
        return lines or self._cold_lines(session_id)

    def archived_lines(self, archive: Archive) -> list[bytes]:
        [(encoding, data)] = self._snapshot.select(
            "encoding, archive_blob",
            "session_transcript_archives",
            "WHERE archive_name = ?",
            archive.name,
        )
        return (unpacked(data) if encoding == "zstd" else data).split(b"\n")

    def waiting_messages(self) -> dict[str, int]:
        """By session key, how many messages were accepted and are in no transcript yet."""
        waiting = "WHERE state != 'cancelled' AND consumed_event_id IS NULL GROUP BY session_key"
        return dict(
            self._snapshot.select("session_key, count(*)", "session_pending_inputs", waiting)
        )

    def _cold_lines(self, session_id: str) -> list[bytes]:
        found = self._snapshot.select(
            "archive_name, archive_blob",
            "session_transcript_cold_archives",
            "WHERE session_id = ?",
            session_id,
        )
        if not found:
            return []
        [(name, data)], folder = found, self._snapshot.path.parent
        folder = folder.with_name("sessions") if folder.name == "agent" else folder
        lines = unpacked(data or (folder / "cold" / Path(name).name).read_bytes()).split(b"\n")
        records = (jsontext.decode(line, _COLD_RECORD) for line in lines if line)
        return [record.row.event_json.encode() for record in records if record.kind == "event"]


def unpacked(data: bytes) -> bytes:
    """Raises one of `UNREADABLE` if this is not Zstandard data, or not all of it."""
    return zstd.decompress(data)
