"""Texts cut into stemmed words exactly as the index in files does it: by SQLite, in memory."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing

from turnkeeper.storage.passages import TOKENIZER

SPOTS_A_PLACE = 1 << 16
"""A spot is a text's place times this, plus how many words come before in it."""

_SCHEMA = f"""CREATE VIRTUAL TABLE texts USING fts5 (text, content='', tokenize='{TOKENIZER}');
CREATE VIRTUAL TABLE words USING fts5vocab (texts, instance);"""
# One row in and one out: for each row, SQLite would make this thread wait for the interpreter.
_ADD = "INSERT INTO texts (rowid, text) SELECT key + ?, value FROM json_each(?)"
_SPOTS = f"""SELECT json_group_object(word, spots) FROM (
SELECT hex(term) AS word, group_concat(doc * {SPOTS_A_PLACE} + offset, ' ') AS spots
FROM words GROUP BY term)"""


def spots_by_word(texts: Sequence[str], first_place: int) -> dict[bytes, str]:
    """Blocks. A word's spots are written in decimal, with spaces between."""
    listed = json.dumps([text.replace("\0", " ") for text in texts], ensure_ascii=False)
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        database.execute(_ADD, (first_place, listed))
        (found,) = database.execute(_SPOTS).fetchone()
    return {bytes.fromhex(word): spots for word, spots in json.loads(found).items()}


def words_of(texts: Sequence[str]) -> list[list[bytes]]:
    """Blocks."""
    found = spots_by_word(texts, 0)
    spotted = sorted((int(spot), word) for word, spots in found.items() for spot in spots.split())
    words: list[list[bytes]] = [[] for _ in texts]
    for spot, word in spotted:
        words[spot // SPOTS_A_PLACE].append(word)
    return words
