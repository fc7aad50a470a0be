"""One session's recall database: filling it from transcripts, and asking it. All of this blocks."""

import re
import sqlite3
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.storage.files.disk import Disk, Stamp
from turnkeeper.storage.files.family import unarchived_name
from turnkeeper.storage.files.reading import scan
from turnkeeper.transcript import ranking
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.recall import Hit, packed, packed_around, passages
from turnkeeper.transcript.terms import indexed_words, terms_of

VERSION = 1
SLICE_BYTES = 1024 * 1024

_SCHEMA = f"""BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (
    name TEXT PRIMARY KEY, stamp TEXT, position INTEGER, entries INTEGER, checksum INTEGER
);
CREATE TABLE IF NOT EXISTS passages (
    message_id TEXT, role TEXT, text TEXT, timestamp INTEGER, place INTEGER PRIMARY KEY
);
CREATE INDEX IF NOT EXISTS passages_by_message ON passages (message_id, timestamp);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (
    text, content='', columnsize=0, tokenize='porter unicode61 remove_diacritics 2'
);
PRAGMA user_version = {VERSION};
COMMIT;"""
_CHECKED_BYTES = 4096
_AROUND_PLACES = 150
_PLACE = re.compile(r"#?([0-9]{1,15})")


class OutdatedError(Exception):
    """The database holds what the transcripts do not, or is of another version."""


class _Progress(NamedTuple):
    """How far one transcript has been read."""

    stamp: str = ""
    position: int = 0
    entries: int = 0
    checksum: int = 0


class Passages:
    def __init__(self, disk: Disk, database: sqlite3.Connection) -> None:
        self._disk, self._database = disk, database
        database.execute("PRAGMA synchronous=NORMAL")  # What a power cut takes is read again.
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not version:
            database.executescript(_SCHEMA)
        elif version != VERSION:
            raise OutdatedError

    def catch_up(self, paths: Sequence[str]) -> bool:
        """Index one slice of what is new in these transcripts. Returns whether that was all."""
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")  # A command line may search beside the runtime.
            known = {
                name: _Progress(*rest) for name, *rest in database.execute("SELECT * FROM files")
            }
            named = {unarchived_name(path): path for path in paths}
            if known.keys() - named.keys():
                raise OutdatedError
            for name, path in named.items():
                progress = known.get(name, _Progress())
                if (stamp := self._disk.stamp(path)) and _as_text(stamp) != progress.stamp:
                    with suppress(FileNotFoundError), self._disk.opened(path, "read") as fd:
                        progress = self._read_slice(fd, stamp, progress)
                    database.execute("REPLACE INTO files VALUES (?,?,?,?,?)", (name, *progress))
                    if progress.stamp != _as_text(stamp):
                        return False
        return True

    def search(self, query: str) -> list[Hit]:
        terms = terms_of(query)
        (total,) = self._database.execute("SELECT max(place) FROM passages").fetchone()
        scored = ranking.scores(
            (self._places_of(_quoted(phrase)) for phrase in terms.phrases),
            (self._places_of(f"{_quoted(prefix)}*") for prefix in terms.prefixes),
            total or 0,
        )
        return packed(ranking.ranked(self._hits(scored), terms, scored))

    def around(self, reference: str) -> list[Hit]:
        """`reference` is a message's id, or a hit's place."""
        (place,) = self._database.execute(
            "SELECT min(place) FROM passages WHERE message_id = ?", (reference,)
        ).fetchone()
        if place is None and (number := _PLACE.fullmatch(reference)):
            place = int(number[1])
        if place is None or not self._hits([place]):
            return []
        return packed_around(
            self._hits(range(place - _AROUND_PLACES, place + _AROUND_PLACES)), place
        )

    def _places_of(self, expression: str) -> list[int]:
        found = self._database.execute(
            "SELECT rowid FROM words WHERE words MATCH ? ORDER BY rowid DESC LIMIT ?",
            (expression, ranking.MAX_PLACES),
        )
        return [place for (place,) in found]

    def _hits(self, places: Collection[int]) -> list[Hit]:
        statement = f"SELECT * FROM passages WHERE place IN ({','.join('?' * len(places))})"
        return [Hit(*columns) for columns in self._database.execute(statement, tuple(places))]

    def _read_slice(self, fd: int, stamp: Stamp, progress: _Progress) -> _Progress:
        start = position = progress.position
        if start and (
            not progress.stamp.startswith(f"{stamp.inode} ")
            or progress.checksum != self._checksum(fd, start)
        ):
            raise OutdatedError  # It was not only appended to.
        entries, reached = progress.entries, _as_text(stamp)
        for offset, length, entry in scan(self._disk, fd, start, stamp.size):
            # Version 1 has no ids: an entry is named by its position, as `numbered` does it.
            self._add(entry if entry.id else replace(entry, id=f"{entries:08x}"))
            position, entries = offset + length, entries + 1
            if position - start >= SLICE_BYTES:
                reached = f"{stamp.inode} in part"
                break
        return _Progress(reached, position, entries, self._checksum(fd, position))

    def _add(self, entry: Entry) -> None:
        execute = self._database.execute
        for number, hit in enumerate(passages(entry)):
            identity = (hit.message_id, hit.timestamp)
            is_copy = "SELECT 1 FROM passages WHERE message_id = ? AND timestamp = ?"
            if not number and execute(is_copy, identity).fetchone():
                return
            columns = (hit.message_id, hit.role, hit.text, hit.timestamp)
            place = execute("INSERT INTO passages VALUES (?, ?, ?, ?, NULL)", columns).lastrowid
            execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (place, indexed_words(hit)))

    def _checksum(self, fd: int, end: int) -> int:
        start = max(end - _CHECKED_BYTES, 0)
        return zlib.crc32(self._disk.read_at(fd, start, end - start))


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _as_text(stamp: Stamp) -> str:
    return " ".join(map(str, stamp))
