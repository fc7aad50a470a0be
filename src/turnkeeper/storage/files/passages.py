"""One session's recall index, in a SQLite file. All of this blocks."""

import sqlite3
from collections.abc import Collection, Sequence
from typing import cast

from turnkeeper.disk import FileReader
from turnkeeper.storage.passages import TOKENIZER, WITHDRAWN, OutdatedError, PassageIndex, Progress
from turnkeeper.transcript import ranking
from turnkeeper.transcript.recall import Hit
from turnkeeper.transcript.terms import Terms, indexed_words

VERSION = 2

_SCHEMA = f"""BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (
    name TEXT PRIMARY KEY, stamp TEXT, position INTEGER, entries INTEGER, checksum INTEGER
);
CREATE TABLE IF NOT EXISTS passages (
    message_id TEXT, role TEXT, text TEXT, timestamp INTEGER, place INTEGER PRIMARY KEY
);
CREATE INDEX IF NOT EXISTS passages_by_message ON passages (message_id, timestamp);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (
    text, content='', columnsize=0, tokenize='{TOKENIZER}'
);
PRAGMA user_version = {VERSION};
COMMIT;"""


class Passages(PassageIndex):
    """In a SQLite file of its own."""

    def __init__(self, disk: FileReader, database: sqlite3.Connection) -> None:
        super().__init__(disk)
        self._database = database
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
            before = {
                name: Progress(*rest) for name, *rest in database.execute("SELECT * FROM files")
            }
            is_done = self._advance(known := dict(before), paths)
            for name, progress in known.items() - before.items():
                database.execute("REPLACE INTO files VALUES (?,?,?,?,?)", (name, *progress))
        return is_done

    def _places_of(self, terms: Terms) -> tuple[list[list[int]], list[list[int]]]:
        return (
            [self._matching(_quoted(phrase)) for phrase in terms.phrases],
            [self._matching(f"{_quoted(prefix)}*") for prefix in terms.prefixes],
        )

    def _matching(self, expression: str) -> list[int]:
        found = self._database.execute(
            "SELECT rowid FROM words WHERE words MATCH ? ORDER BY rowid DESC LIMIT ?",
            (expression, ranking.MAX_PLACES),
        )
        return [place for (place,) in found]

    def _count(self) -> int:
        return int(self._database.execute("SELECT max(place) FROM passages").fetchone()[0] or 0)

    def _first_place(self, message_id: str) -> int | None:
        statement = "SELECT min(place) FROM passages WHERE message_id = ?"
        return cast(int | None, self._database.execute(statement, (message_id,)).fetchone()[0])

    def _hits(self, places: Collection[int]) -> list[Hit]:
        statement = f"SELECT * FROM passages WHERE place IN ({','.join('?' * len(places))})"
        return [Hit(*columns) for columns in self._database.execute(statement, tuple(places))]

    def _withdraw(self, message_id: str) -> bool:
        statement = "UPDATE passages SET message_id = ?, text = ? WHERE place >= ?"
        blank = (WITHDRAWN.message_id, WITHDRAWN.text)
        if first := self._first_place(message_id):
            self._database.execute(statement, (*blank, first))
        return bool(first)

    def _add(self, hits: list[Hit]) -> None:
        execute = self._database.execute
        is_copy = "SELECT 1 FROM passages WHERE message_id = ? AND timestamp = ?"
        if execute(is_copy, (hits[0].message_id, hits[0].timestamp)).fetchone():
            return
        for hit in hits:
            columns = (hit.message_id, hit.role, hit.text, hit.timestamp)
            place = execute("INSERT INTO passages VALUES (?, ?, ?, ?, NULL)", columns).lastrowid
            execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (place, indexed_words(hit)))


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
