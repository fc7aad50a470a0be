"""Finding damage in the journal, and salvaging what can still be read. All of this blocks.

- Rows are reached only through their tables' own trees, never by scanning free pages. So nothing
  that was deleted comes back: no revoked token, no confirmed delivery, no erased text.
- The damaged files are kept as a backup, and the new journal replaces them only once it is whole.
- Sessions and transcripts are not in the journal, so its damage costs no conversation.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import msgspec

from turnkeeper.admin.findings import Finding
from turnkeeper.clock import Clock
from turnkeeper.disk import Disk
from turnkeeper.errors import CorruptStoreError
from turnkeeper.runs.record import RunRecord
from turnkeeper.storage.backups import UNFINISHED, back_up_file, replace_file
from turnkeeper.storage.files import journal
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.patches import RowPatch
from turnkeeper.storage.sql.deliveries import Delivery
from turnkeeper.storage.sql.migrations import VERSION, columns_by_table
from turnkeeper.storage.sql.tokens import Token

_RECORDS: dict[str, tuple[str, type]] = {
    "runs": ("record", RunRecord),
    "patches": ("patch", RowPatch),
    "deliveries": ("delivery", Delivery),
    "tokens": ("token", Token),
    "cron_jobs": ("record", dict),
    "cron_runs": ("entry", dict),
}
"""Each table's JSON column and its type. SQLite has no checksums, so decoding is the only check."""

_HEADER_BYTES = 100
_LAST_ROWID = 2**40
_UNREADABLE = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)


def check_journal(disk: Disk, layout: Layout, clock: Clock, *, fix: bool) -> list[Finding]:
    """Returns a finding if the journal is damaged. To `fix`, hold the state directory's lock."""
    try:
        is_whole = journal.read(disk, layout, _is_whole)
    except CorruptStoreError:
        is_whole = False
    if is_whole:
        return []
    message = f"The journal {layout.journal} is damaged."
    if not fix:
        advice = (
            "doctor --fix keeps what can be read of it. Sessions and transcripts are elsewhere."
        )
        return [Finding("damaged-journal", "fixable", f"{message} {advice}")]
    backup = back_up_file(disk, layout.journal, clock.now_ms())
    if log := disk.read(f"{layout.journal}-wal"):
        replace_file(disk, f"{backup}-wal", log[0])
    details = _salvage(disk, layout.journal)
    message += " A new one holds what could be read of it."
    return [Finding("damaged-journal", "fixed", message, details, backup)]


def _is_whole(database: sqlite3.Connection) -> bool:
    for table, columns in columns_by_table().items():  # Raises if a name is damaged.
        database.execute(f"SELECT {', '.join(columns)} FROM {table} LIMIT 0")
    is_sound = database.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
    return is_sound and not any(_undecodable(database, table) for table in _RECORDS)


def _undecodable(database: sqlite3.Connection, table: str) -> list[int]:
    """The rowids of the records that are not what their table holds."""
    column, kind = _RECORDS[table]
    rows = database.execute(f"SELECT rowid, {column} FROM {table}")
    return [rowid for rowid, record in rows if not _decodes(record, kind)]


def _decodes(record: Any, kind: type) -> bool:
    try:
        msgspec.json.decode(record, type=kind)
    except (msgspec.DecodeError, TypeError, UnicodeDecodeError):
        return False
    return True


def _salvage(disk: Disk, path: str) -> tuple[str, ...]:
    """Replace the journal at `path`. Returns a line for each table that has rows or lost some."""
    scratch, draft = f"{path}.damaged{UNFINISHED}", path + UNFINISHED
    for leftover in (scratch, draft):
        _remove_database(disk, leftover)
    with closing(disk.connect(draft)) as new:
        _copy_with_a_header(disk, path, scratch, draft)
        with closing(sqlite3.connect(scratch)) as old:
            old.execute(
                "PRAGMA writable_schema = ON"
            )  # Then SQLite reads a file that is cut short.
            version = _version_of(old)
            journal.migrate(new, 0, version)
            with new:
                lossy = {table for table in _tables(new) if not _copy_table(old, new, table)}
        journal.migrate(new, version)
        with new:
            for table in _RECORDS:
                for rowid in _undecodable(new, table):
                    new.execute(f"DELETE FROM {table} WHERE rowid = ?", (rowid,))
                    lossy.add(table)
        counts = {t: new.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in _tables(new)}
    _remove_database(disk, scratch)
    for suffix in ("-wal", "-shm"):  # SQLite would apply the old log to the new file.
        disk.remove(path + suffix)
    disk.sync_folder(folder := os.path.dirname(path))
    disk.rename(draft, path)
    disk.sync_folder(folder)
    return tuple(
        f"{table}: {count} kept{', and others may be lost' if table in lossy else ''}"
        for table, count in counts.items()
        if count or table in lossy
    )


def _copy_with_a_header(disk: Disk, path: str, scratch: str, sound: str) -> None:
    """Copy the database and its log. If its header is lost, it gets that of the `sound` one."""
    (data, _), (model, _) = disk.read(path) or (b"", None), disk.read(sound) or (b"", None)
    if data[:24] != model[:24]:  # The magic text, the page size and the format's numbers.
        # A page count of 0 tells SQLite to go by the file's size.
        data = model[:28] + bytes(4) + model[32:_HEADER_BYTES] + data[_HEADER_BYTES:]
    disk.write_new(scratch, [data])
    if log := disk.read(f"{path}-wal"):
        disk.write_new(f"{scratch}-wal", [log[0]])


def _version_of(database: sqlite3.Connection) -> int:
    with suppress(*_UNREADABLE):
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if 0 < version <= VERSION:
            return int(version)
        if "answered_addresses" not in _tables(database):  # The header was lost.
            return 1
    return VERSION


def _tables(database: sqlite3.Connection) -> list[str]:
    statement = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return [name for (name,) in database.execute(statement)]


def _copy_table(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> bool:
    """Copy every row that can be read. Returns whether that was all of them."""
    columns = [name for _, name, *_ in new.execute(f"PRAGMA table_info({table})")]
    names = ", ".join(columns)
    insert = f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({', '.join('?' * len(columns))})"
    json_at = columns.index(_RECORDS[table][0]) if table in _RECORDS else None
    is_all = True
    for row in _readable_rows(old, f"SELECT rowid, {names} FROM {table} NOT INDEXED"):
        is_kept = False
        if row and (json_at is None or _decodes(row[json_at], dict)):
            with suppress(sqlite3.IntegrityError):
                is_kept = new.execute(insert, row).rowcount > 0
        is_all &= is_kept
    return is_all


def _readable_rows(database: sqlite3.Connection, select: str) -> Iterator[list[Any] | None]:
    """Each row that `select` can reach, and `None` for each look-up that met damage.

    A scan would stop at the first damaged page, so each row is looked up by itself. Past damage the
    steps grow, and the rows that a step passed over are then read backwards.
    """
    after = last_read = 0
    while after < _LAST_ROWID:
        try:
            found = database.execute(f"{select} WHERE rowid > ? ORDER BY 1 LIMIT 1", (after,))
            row = found.fetchone()
        except _UNREADABLE:
            yield None
            after += 1 + (after - last_read) // 64
            continue
        if after > last_read:
            yield from _rows_between(database, select, last_read, after + 1)
        if row is None:
            return
        if row[0] > after:  # A damaged page can hold rowids that are out of order.
            yield list(row[1:])
        after = last_read = max(row[0], after + 1)


def _rows_between(
    database: sqlite3.Connection, select: str, after: int, before: int
) -> Iterator[list[Any]]:
    """Newest first, until damage."""
    statement = f"{select} WHERE rowid < ? ORDER BY 1 DESC LIMIT 1"
    with suppress(*_UNREADABLE):
        while (row := database.execute(statement, (before,)).fetchone()) and after < row[
            0
        ] < before:
            before = row[0]
            yield list(row[1:])


def _remove_database(disk: Disk, path: str) -> None:
    for suffix in ("-wal", "-shm", ""):
        disk.remove(path + suffix)
