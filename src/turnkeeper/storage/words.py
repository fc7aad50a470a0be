"""Texts cut into stemmed words as a session's index in files does it: by SQLite, in memory."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from turnkeeper.storage.passages import TOKENIZER

SPOTS_A_PLACE = 1 << 16
"""A spot is a text's place times this, plus how many words come before in it."""

_SCHEMA = f"""PRAGMA temp_store = MEMORY;
CREATE VIRTUAL TABLE texts USING fts5 (text, content='', tokenize='{TOKENIZER}');
CREATE VIRTUAL TABLE words USING fts5vocab (texts, instance);"""
# One row in and one out: for each row, SQLite would make this thread wait for the interpreter.
_ADD = "INSERT INTO texts (rowid, text) SELECT key + ?, value FROM json_each(?)"
_SPOTS = f"""SELECT json_group_object(word, spots) FROM (
SELECT hex(term) AS word, group_concat(doc * {SPOTS_A_PLACE} + offset, ' ') AS spots
FROM words GROUP BY term)"""
_LONGEST_STEM_CHARS = 100
_STEMS = f"""SELECT CAST(group_concat(doc || ',' || stems, ';') AS BLOB) FROM (
SELECT doc, group_concat(DISTINCT substr(term, 1, {_LONGEST_STEM_CHARS})) AS stems
FROM words GROUP BY doc)"""


def spots_by_word(texts: Sequence[str], first_place: int) -> dict[bytes, str]:
    """Blocks. A word's spots are written in decimal, with spaces between."""
    found = _select(_SPOTS, texts, first_place)
    return {bytes.fromhex(word): spots for word, spots in json.loads(found).items()}


def words_of(texts: Sequence[str]) -> list[list[bytes]]:
    """Blocks."""
    found = spots_by_word(texts, 0)
    spotted = sorted((int(spot), word) for word, spots in found.items() for spot in spots.split())
    words: list[list[bytes]] = [[] for _ in texts]
    for spot, word in spotted:
        words[spot // SPOTS_A_PLACE].append(word)
    return words


def stems_of(texts: Sequence[str]) -> list[str]:
    """Blocks. Each text's different stems, with a space before and after each."""
    stems = [""] * len(texts)
    # The stemmer works on bytes, and can cut a letter in two.
    found = (_select(_STEMS, texts, 0) or b"").decode(errors="replace")
    for listed in filter(None, found.split(";")):
        number, _, words = listed.partition(",")
        stems[int(number)] = f" {words.replace(',', ' ')} "
    return stems


def _select(statement: str, texts: Sequence[str], first_place: int) -> Any:
    listed = json.dumps([text.replace("\0", " ") for text in texts], ensure_ascii=False)
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        database.execute(_ADD, (first_place, listed))
        (found,) = database.execute(statement).fetchone()
    return found
