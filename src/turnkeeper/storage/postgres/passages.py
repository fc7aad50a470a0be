"""One session's recall index, as rows in the database. All of this blocks."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.storage.passages import WITHDRAWN, OutdatedError, PassageIndex, Progress, hashed
from turnkeeper.storage.postgres.reader import ChunkReader
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.words import SPOTS_A_PLACE, spots_by_word, words_of
from turnkeeper.transcript.ranking import MAX_PLACES
from turnkeeper.transcript.recall import Hit
from turnkeeper.transcript.terms import Terms, indexed_words

_LONGEST_WORD_BYTES = 256  # An index entry has to fit a third of a page.
_HIT = msgspec.json.Decoder(Hit)
_PROGRESS = msgspec.json.Decoder(dict[str, Progress])
_SPOTS = """SELECT low, high, string_agg(spots, ' ')
FROM unnest(?::bytea[], ?::bytea[]) AS ranges (low, high),
LATERAL (SELECT spots FROM recall_words WHERE recall = ? AND word BETWEEN low AND high OFFSET 0)
AS found GROUP BY low, high"""
_FORGET = """WITH gone AS (DELETE FROM recall WHERE session_key = ? RETURNING id),
passages AS (DELETE FROM recall_passages WHERE recall = (TABLE gone))
DELETE FROM recall_words WHERE recall = (TABLE gone)"""

_Range = tuple[bytes, bytes]


class DatabasePassages(PassageIndex):
    """For one transaction, which begins with `lock_index` and `catch_up`."""

    def __init__(self, reader: ChunkReader, key: str) -> None:
        super().__init__(reader)
        self._sql, self._key, self._id = reader.sql, key, 0
        self._messages: list[list[Hit]] = []

    def catch_up(self, paths: Sequence[str]) -> bool:
        """Index one slice of what is new in these transcripts. Returns whether that was all."""
        sql, key = self._sql, (self._key,)
        self._id, progress = (
            sql.execute("SELECT id, progress FROM recall WHERE session_key = ?", key).fetchone()
            or sql.execute(
                "INSERT INTO recall VALUES (DEFAULT, ?, '{}') RETURNING id, progress", key
            ).fetchone()
        )
        known = _PROGRESS.decode(progress)
        try:
            is_done = self._advance(known, paths)
        except OutdatedError:
            forget_index(self._key, sql)
            return False
        if (reached := jsontext.encode(known)) != progress:
            self._store(self._new_hits())
            sql.execute("UPDATE recall SET progress = ? WHERE id = ?", (reached, self._id))
        return is_done

    def _add(self, hits: list[Hit]) -> None:
        self._messages.append(hits)

    def _withdraw(self, message_id: str) -> bool:
        self._store(self._new_hits())
        self._messages.clear()
        if first := self._first_place(message_id):
            self._sql.execute(
                "UPDATE recall_passages SET message = 0, hit = ? WHERE recall = ? AND place >= ?",
                (jsontext.encode(WITHDRAWN), self._id, first),
            )
        return bool(first)

    def _new_hits(self) -> list[Hit]:
        earlier = self._of_messages(hits[0].message_id for hits in self._messages)
        seen, new = {(hit.message_id, hit.timestamp) for hit in earlier}, list[Hit]()
        for hits in self._messages:
            if (identity := (hits[0].message_id, hits[0].timestamp)) not in seen:
                seen.add(identity)
                new += hits
        return new

    def _store(self, hits: list[Hit]) -> None:
        first = self._count() + 1
        places = list(range(first, first + len(hits)))
        self._sql.execute(
            """INSERT INTO recall_passages
            SELECT ?, * FROM unnest(?::bigint[], ?::bigint[], ?::bytea[])""",
            (
                self._id,
                places,
                [hashed(hit.message_id) for hit in hits],
                [jsontext.encode(replace(hit, place=first + n)) for n, hit in enumerate(hits)],
            ),
        )
        found = spots_by_word(list(map(indexed_words, hits)), first)
        self._sql.execute(
            "INSERT INTO recall_words SELECT ?, ?, * FROM unnest(?::bytea[], ?::text[])",
            (self._id, first, list(map(_short, found)), list(found.values())),
        )

    def _places_of(self, terms: Terms) -> tuple[list[list[int]], list[list[int]]]:
        """A term is a row of words that follow each other, and each of those a range of words."""
        count, cut = len(terms.phrases), words_of([*terms.phrases, *terms.prefixes])
        sought = [[(word, word) for word in map(_short, words)] for words in cut]
        for ranges in filter(None, sought[count:]):
            ranges[-1] = (ranges[-1][0], ranges[-1][0] + b"\xff")
        wanted = list({each for ranges in sought for each in ranges})
        bounds = ([low for low, _ in wanted], [high for _, high in wanted])
        spots = defaultdict[_Range, set[int]](set)
        for low, high, listed in self._sql.execute(_SPOTS, (*bounds, self._id)).fetchall():
            spots[low, high] = set(map(int, listed.split()))
        places = [_places([spots[each] for each in ranges]) for ranges in sought]
        return places[:count], places[count:]

    def _count(self) -> int:
        statement = "SELECT coalesce(max(place), 0) FROM recall_passages WHERE recall = ?"
        return int(self._sql.execute(statement, (self._id,)).fetchone()[0])

    def _first_place(self, message_id: str) -> int | None:
        hits = self._of_messages([message_id])
        return min((hit.place for hit in hits if hit.message_id == message_id), default=None)

    def _hits(self, places: Collection[int]) -> list[Hit]:
        return self._select("place", list(places))

    def _of_messages(self, ids: Iterable[str]) -> list[Hit]:
        return self._select("message", list(map(hashed, ids)))

    def _select(self, column: str, values: list[int]) -> list[Hit]:
        statement = f"""SELECT hit FROM recall_passages
        WHERE recall = ? AND {column} = ANY(?::bigint[]) ORDER BY place"""
        found = self._sql.execute(statement, (self._id, values)).fetchall()
        return [_HIT.decode(hit) for (hit,) in found]


def lock_index(key: str, sql: Sql) -> None:
    sql.execute("SELECT pg_advisory_xact_lock(?)", (hashed(key),))


def forget_index(key: str, sql: Sql) -> None:
    """Call it in a transaction."""
    lock_index(key, sql)
    sql.execute(_FORGET, (key,))


def _places(in_a_row: Sequence[set[int]]) -> list[int]:
    starts = in_a_row[0] if in_a_row else set()
    for distance, spots in enumerate(in_a_row[1:], 1):
        starts = {start for start in starts if start + distance in spots}
    return heapq.nlargest(MAX_PLACES, {start // SPOTS_A_PLACE for start in starts})


def _short(word: bytes) -> bytes:
    if len(word) <= _LONGEST_WORD_BYTES:
        return word
    return word[:_LONGEST_WORD_BYTES] + hashlib.blake2b(word, digest_size=8).digest()
