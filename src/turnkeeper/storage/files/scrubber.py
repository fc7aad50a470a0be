"""Removing what deleted rows leave behind in a SQLite file, in short steps. All of this blocks.

With `secure_delete`, SQLite zeroes a row when it deletes it. Two kinds of copy remain: pages in the
write-ahead log, and rows that it once moved, in the unused middle of the page that they left.

- A small file is rebuilt by `VACUUM`. That would hold up every commit for seconds in a large one,
  so there the unused middles are zeroed in place. See sqlite.org/fileformat.html, section 1.6.
- A step runs on the only connection that writes, between transactions, and with the log empty.
  It changes no byte that SQLite reads, so a crash during it does no harm.
- Closing any descriptor of the file would drop SQLite's locks. Ours is closed after the connection.
"""

import sqlite3
import struct
from collections.abc import Iterator

from turnkeeper.disk import Disk
from turnkeeper.errors import UnavailableError

STEP_BYTES = 4 * 1024 * 1024

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
"""By a page's first byte. Other kinds of page start with a page number, or with zeroes."""
_MAX_PAGES = 2 << 24
"""In a larger file, a page number could start with one of those bytes."""


class Scrubber:
    def __init__(self, disk: Disk, path: str) -> None:
        self._disk, self._path = disk, path
        self._fd: int | None = None

    def step(self, database: sqlite3.Connection, offset: int) -> int:
        """Scrub the file from `offset` on, for a while. Returns the next offset, or 0 at the end.

        Raises:
            UnavailableError: Another program is reading the log.
        """
        (page_bytes,) = database.execute("PRAGMA page_size").fetchone()
        (pages,) = database.execute("PRAGMA page_count").fetchone()
        (mode,) = database.execute("PRAGMA journal_mode").fetchone()  # A simulated one has no log.
        if rebuilds := pages * page_bytes <= STEP_BYTES or pages >= _MAX_PAGES or mode != "wal":
            database.execute("VACUUM")
        if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise UnavailableError(f"Another program is reading {self._path}. Erase again.")
        if rebuilds:
            return 0
        if self._fd is None:
            self._fd = self._disk.open(self._path, "overwrite")
        data = self._disk.read_at(self._fd, offset, STEP_BYTES)
        if leftovers := list(_leftovers(data, page_bytes)):
            for start, end in leftovers:
                self._disk.write_at(self._fd, offset + start, bytes(end - start))
            database.execute("PRAGMA shrink_memory")  # Or its cache would write them back.
            self._disk.sync(self._fd, self._path)
        return offset + STEP_BYTES if len(data) == STEP_BYTES else 0

    def close(self) -> None:
        if self._fd is not None:
            self._disk.close(self._fd)
            self._fd = None


def _leftovers(data: bytes, page_bytes: int) -> Iterator[tuple[int, int]]:
    """The ranges between each page's list of cells and its cells, where they are not all zeroes."""
    for page in range(0, len(data), page_bytes):
        if header_bytes := _HEADER_BYTES.get(data[page]):
            cells, cells_at = struct.unpack_from(">HH", data, page + 3)
            start, end = page + header_bytes + 2 * cells, page + min(cells_at or 65_536, page_bytes)
            if start < end and data[start:end] != bytes(end - start):
                yield start, end
