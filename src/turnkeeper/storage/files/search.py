"""The index of all sessions, in one SQLite file. All of this blocks.

No connection stays open between jobs, and `FileStorage` runs one job at a time.
"""

import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

import msgspec

from turnkeeper.disk import Disk
from turnkeeper.storage.files.recall import is_damage, remove_database
from turnkeeper.storage.files.scrubber import Scrubber
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.passages import OutdatedError
from turnkeeper.storage.search import SearchIndex
from turnkeeper.storage.sql.version_2 import SEARCH_TABLES

logger = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 1

_SCHEMA = f"""BEGIN IMMEDIATE;
{SEARCH_TABLES.replace("SERIAL_KEY", "INTEGER PRIMARY KEY")}
CREATE VIRTUAL TABLE search_words USING fts5 (
    words, content='', columnsize=0, detail=none, tokenize='ascii'
);
CREATE TRIGGER add_words AFTER INSERT ON search_passages BEGIN
    INSERT INTO search_words (rowid, words) VALUES (new.id, new.words);
END;
CREATE TRIGGER remove_words AFTER DELETE ON search_passages BEGIN
    INSERT INTO search_words (search_words, rowid, words) VALUES ('delete', old.id, old.words);
END;
PRAGMA user_version = {VERSION};
COMMIT;"""
# FTS5 keeps a deleted word until it merges its segments, and does not merge a lone one. So a word
# is added and deleted first, which makes two more.
_MERGE = """
INSERT INTO search_words (rowid, words) VALUES (0, 'x');
INSERT INTO search_words (search_words, rowid, words) VALUES ('delete', 0, 'x');
INSERT INTO search_words (search_words) VALUES ('optimize');"""


class FileSearchIndex(SearchIndex):
    def newest_with_words(
        self,
        words: Sequence[str],
        before: int,
        conditions: str,
        parameters: Sequence[object],
        limit: int,
    ) -> list[tuple[int, int]]:
        statement = f"""SELECT p.id, p.session
        FROM search_words CROSS JOIN search_passages AS p ON p.id = search_words.rowid
        WHERE search_words MATCH ? AND search_words.rowid < ? {conditions}
        ORDER BY search_words.rowid DESC LIMIT ?"""
        expression = " ".join(f'"{word}"' for word in words)
        return self._sql.execute(statement, (expression, before, *parameters, limit)).fetchall()


def use_index(disk: Disk, layout: Layout, job: Callable[[SearchIndex], T]) -> T:
    """Run `job` in a transaction. A damaged index is removed, and `OutdatedError` raised."""

    def in_transaction(database: sqlite3.Connection) -> T:
        database.execute("PRAGMA synchronous=NORMAL")  # What a power cut takes is read again.
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not version:
            database.executescript(_SCHEMA)
        elif version != VERSION:
            raise OutdatedError("It is of another version.")
        with database:
            database.execute("BEGIN")
            return job(FileSearchIndex(database, disk, layout))

    return _connected(disk, layout.search_index, in_transaction)


def scrub_index(disk: Disk, layout: Layout) -> None:
    """Leave no byte of what the index has forgotten, in its segments, free pages or log.

    A damaged index is removed, and `OutdatedError` raised.
    """

    def scrub(database: sqlite3.Connection) -> None:
        database.executescript(_MERGE)
        offset = scrubber.step(database, 0)
        while offset:
            offset = scrubber.step(database, offset)

    with closing(Scrubber(disk, layout.search_index)) as scrubber:
        _connected(disk, layout.search_index, scrub)


def _connected(disk: Disk, path: str, job: Callable[[sqlite3.Connection], T]) -> T:
    disk.make_folder(os.path.dirname(path))
    try:
        with closing(disk.connect(path)) as database:
            return job(database)
    except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError, OutdatedError) as error:
        if isinstance(error, sqlite3.OperationalError) and not is_damage(error):
            raise  # A full disk, for example.
        logger.warning("The search index cannot be used, and will be built again. %s", error)
        remove_database(disk, path)
        raise OutdatedError from error
