"""The rows that this node has lately read or written. It hears of no other node's changes.

- A row is as new as the last `read` or commit of it here. Whoever needs a newer one reads again.
- An answer replaces what was cached before it was asked for, even with a lower version: a fail-over
  can take writes back. Of two answers that were on their way together, the higher version stays.
- The cache has two generations of `GENERATION_BYTES`. When the young one is full the old one is
  dropped, but for the rows of sessions that have an actor here.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from turnkeeper.sessions.rows import Row
from turnkeeper.storage.batches import Batcher, in_halves
from turnkeeper.storage.format.patches import session_row
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.row_queries import by_key

GENERATION_BYTES = 4 * 1024 * 1024
_ENTRY_BYTES = 300
"""What an entry takes besides its row's data."""
_DECODED_ROWS = 2048


class _Entry(NamedTuple):
    version: int
    data: bytes | None
    stored_at: int


class RowCache:
    def __init__(self, database: Database, is_held: Callable[[str], bool]) -> None:
        """`is_held` says whether a session's row must stay."""
        self._database, self._is_held = database, is_held
        self._young: dict[str, _Entry] = {}
        self._old: dict[str, _Entry] = {}
        self._young_bytes = 0
        self._decoded: dict[str, Row] = {}
        self.time = 0
        """Counts the changes to the cache. Note it before asking the database, for `put`."""
        self.batcher = Batcher[Collection[str]](partial(in_halves, self._read_batch))

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def data(self, key: str) -> bytes | None:
        entry = self._young.get(key) or self._old.get(key)
        return entry.data if entry else None

    def row(self, key: str) -> Row | None:
        """Rows that are in use are decoded once for each change."""
        row = self._decoded.get(key)
        if row is None and (row := session_row(self.data(key))):
            if len(self._decoded) >= _DECODED_ROWS:
                self._decoded.clear()
            self._decoded[key] = row
        return row

    def decoded(self, key: str, data: bytes | None) -> Row | None:
        """The row in `data`, which is likely to be the cached one."""
        return self.row(key) if data == self.data(key) else session_row(data)

    def put(self, key: str, version: int, data: bytes | None, asked_at: int) -> None:
        """Take in the answer to a commit."""
        self._make_room()
        self._store(key, version, data, asked_at)

    async def read(self, keys: Collection[str]) -> dict[str, bytes]:
        """The stored rows of these sessions. Reads that arrive together share a statement."""
        found: dict[str, bytes] = await self.batcher.submit(keys) if keys else {}
        return found

    async def _read_batch(self, jobs: list[Collection[str]]) -> list[dict[str, bytes]]:
        keys, asked_at = dict.fromkeys(key for job in jobs for key in job), self.time
        stored = await self._database.run(partial(by_key, keys))
        self._make_room()  # Only now, so that all of one batch is there when its callers go on.
        rows = {key: self._store(key, *stored.get(key, (0, None)), asked_at) for key in keys}
        return [{key: data for key in job if (data := rows[key])} for job in jobs]

    def _store(self, key: str, version: int, data: bytes | None, asked_at: int) -> bytes | None:
        """Returns the newest data that is known."""
        cached = self._young.pop(key, None)
        self._young_bytes -= _size(cached) if cached else 0
        cached = cached or self._old.pop(key, None)
        self.time += 1
        entry = _Entry(version, data, self.time)
        if cached and cached.stored_at > asked_at and cached.version > version:
            entry = cached
        elif not cached or cached.data != data:
            self._decoded.pop(key, None)
        self._young[key] = entry
        self._young_bytes += _size(entry)
        return entry.data

    def _make_room(self) -> None:
        if self._young_bytes >= GENERATION_BYTES:
            held = {key: entry for key, entry in self._old.items() if self._is_held(key)}
            self._old, self._young, self._young_bytes = held | self._young, {}, 0
            self._decoded.clear()


def _size(entry: _Entry) -> int:
    return _ENTRY_BYTES + len(entry.data or b"")
