"""One store's rows in memory: bytes, kept in listing order so that no operation scans them."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice, takewhile

import msgspec
from sortedcontainers import SortedList

from turnkeeper import jsontext
from turnkeeper.errors import CorruptStoreError
from turnkeeper.sessions.keys import matcher
from turnkeeper.sessions.listing import Facts, Listed, Listing, Query, Rank
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.patches import RowPatch, read_facts, read_row, session_row

_CHUNK_BYTES = 512 * 1024
_DECODED_ROWS = 2048


class RowTable:
    def __init__(self, rows: dict[str, bytes]) -> None:
        self.rows = rows
        self._decoded: dict[str, Row] = {}
        self._sorted_keys: SortedList[str] | None = None
        """Made for the first search by pattern."""
        self.facts = {key: read_facts(data) for key, data in rows.items()}
        self.labels = {facts.label: key for key, facts in self.facts.items() if facts.label}
        self._orders: dict[bool, SortedList[Rank]] = {
            archived: SortedList(
                facts.rank(key)
                for key, facts in self.facts.items()
                if (facts.archived_at is not None) == archived
            )
            for archived in (False, True)
        }

    def row(self, key: str) -> Row | None:
        """Rows that are in use are decoded once for each change."""
        row = self._decoded.get(key)
        if row is None and (row := session_row(self.rows.get(key))):
            if len(self._decoded) >= _DECODED_ROWS:
                self._decoded.clear()
            self._decoded[key] = row
        return row

    def apply(self, patch: RowPatch) -> None:
        self.put(patch.key, patch.applied_to(self.rows.get(patch.key)))

    def put(self, key: str, data: bytes | None) -> None:
        self._decoded.pop(key, None)
        if self._sorted_keys is not None and (key in self.rows) != (data is not None):
            (self._sorted_keys.remove if data is None else self._sorted_keys.add)(key)
        if old := self.facts.pop(key, None):
            self._order_of(old).remove(old.rank(key))
            if old.label and self.labels.get(old.label) == key:
                del self.labels[old.label]
        if data is None:
            self.rows.pop(key, None)
            return
        self.rows[key] = data
        self.facts[key] = facts = read_facts(data)
        self._order_of(facts).add(facts.rank(key))
        if facts.label:
            self.labels[facts.label] = key

    def matching(self, query: Query) -> tuple[list[Rank], int]:
        """The best ranks that could be on the query's page, and how many rows match in all."""
        order = self._orders[query.archived]
        end = None if query.limit is None else query.offset + query.limit
        if query.key_pattern:
            facts = ((key, self.facts[key]) for key in self.keys_matching(query.key_pattern))
            order = SortedList([its.rank(k) for k, its in facts if self._order_of(its) is order])
        if not query.filters_rows:
            return list(islice(order, end)), len(order)
        ranks = [rank for rank in order if query.matches(rank[2], self.facts[rank[2]])]
        return ranks[:end], len(ranks)

    def keys_matching(self, pattern: str) -> list[str]:
        """In order. Only the keys that start as `pattern` does, up to its first `*`, are tried."""
        if self._sorted_keys is None:
            self._sorted_keys = SortedList(self.rows)
        prefix, matches = pattern.partition("*")[0], matcher(pattern)
        near = takewhile(lambda key: key.startswith(prefix), self._sorted_keys.irange(prefix))
        return list(filter(matches, near))

    def _order_of(self, facts: Facts) -> "SortedList[Rank]":
        return self._orders[facts.archived_at is not None]


def select_rows(tables: Mapping[str, RowTable], query: Query) -> Listing:
    """One page from the tables of several agents."""
    pages, total = [], 0
    for agent_id, table in tables.items():
        if query.agent_ids is None or agent_id in query.agent_ids:
            ranks, count = table.matching(query)
            pages.append([(rank, agent_id) for rank in ranks])
            total += count
    end = None if query.limit is None else query.offset + query.limit
    listed = [
        Listed(key, agent_id, tables[agent_id].row(key) or read_row(tables[agent_id].rows[key]))
        for (_, _, key), agent_id in islice(heapq.merge(*pages), query.offset, end)
    ]
    return Listing(listed, total)


def parse_store(data: bytes, path: str) -> dict[str, bytes]:
    """Raises `CorruptStoreError`: a store that does not parse is never read as empty."""
    try:
        rows = jsontext.decode(data.removeprefix(b"\xef\xbb\xbf"), jsontext.RAW_OBJECT)
    except msgspec.DecodeError as error:
        raise CorruptStoreError(f"{path} does not parse: {_position(error, data)}.") from None
    return {key: bytes(row) for key, row in rows.items()}


def store_chunks(rows: Mapping[str, bytes]) -> Iterator[bytes]:
    """The file, in pieces small enough that making one does not hold up other threads."""
    encode, items, opening = msgspec.json.encode, iter(rows.items()), b"{\n  "
    count = 1 + len(rows) * _CHUNK_BYTES // (1 + sum(map(len, rows.values())))
    while chunk := [encode(key) + b": " + row for key, row in islice(items, count)]:
        yield opening + b",\n  ".join(chunk)
        opening = b",\n  "
    yield b"\n}\n" if rows else b"{}\n"


def _position(error: msgspec.DecodeError, data: bytes) -> str:
    if not data.strip():
        return "it is empty"
    _, found, byte = str(error).removesuffix(")").rpartition("(byte ")
    offset = int(byte) if found else len(data)
    if isinstance(error, msgspec.ValidationError):
        return "it is not a JSON object"
    line = data.count(b"\n", 0, offset) + 1
    return f"{error}, at line {line}" if found else f"it ends early, at line {line} (byte {offset})"
