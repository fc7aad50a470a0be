"""One session's recall index on any backend: filling it, and asking it. All of this blocks.

- The index is a cache. `Progress` records how far each transcript has been read.
- A transcript is only appended to. If one has changed in any other way, or is gone, the index
  raises `OutdatedError` and is built again.
- A message that a rotation copied is indexed once. Places number the passages in order.
"""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.disk import FileReader, Stamp
from turnkeeper.storage.format.lineage import unarchived_name
from turnkeeper.storage.format.reader import scan
from turnkeeper.transcript import ranking
from turnkeeper.transcript.recall import Hit, packed, packed_around, passages
from turnkeeper.transcript.terms import Terms, terms_of

MAX_THREADS = 2
"""Recall leaves the disk's other threads, and most of the interpreter, to the turns."""
SLICE_BYTES = 1024 * 1024
TOKENIZER = "porter unicode61 remove_diacritics 2"
WITHDRAWN = Hit("", "", "", 0)
"""What is left of a passage that an edit withdrew."""
_CHECKED_BYTES = 4096
_AROUND_PLACES = 150
_PLACE = re.compile(r"#?([0-9]{1,15})")


class OutdatedError(Exception):
    """The database holds what the transcripts do not, or is of another version."""


class Progress(NamedTuple):
    """How far one transcript has been read."""

    stamp: str = ""
    position: int = 0
    entries: int = 0
    checksum: int = 0


class PassageReader(ABC):
    """Reads what is new in a session's transcripts, and hands the passages to an index."""

    def __init__(self, disk: FileReader) -> None:
        self._disk = disk
        self._reading = ""
        """The `unarchived_name` of the transcript that is being read."""
        self.bytes_read = 0

    @abstractmethod
    def _add(self, hits: list[Hit]) -> None:
        """Index one message's passages, unless a message with the same id and time is there."""

    @abstractmethod
    def _withdraw(self, message_id: str) -> bool:
        """Take that message's passages, and all later ones, out of the search, if it has any."""

    def _advance(self, known: dict[str, Progress], paths: Sequence[str]) -> bool:
        """Index one slice, and bring `known` up to it. Returns whether that was all."""
        named = {unarchived_name(path): path for path in paths}
        if known.keys() - named.keys():
            raise OutdatedError
        for name, path in named.items():
            progress = known.get(name, Progress())
            if (stamp := self._disk.stamp(path)) and _as_text(stamp) != progress.stamp:
                self._reading = name
                with suppress(FileNotFoundError), self._disk.opened(path, "read") as fd:
                    progress = self._read_slice(fd, stamp, progress)
                known[name] = progress
                if progress.stamp != _as_text(stamp):
                    return False
        return True

    def _read_slice(self, fd: int, stamp: Stamp, progress: Progress) -> Progress:
        start = position = progress.position
        if start and (
            not progress.stamp.startswith(f"{stamp.inode} ")
            or progress.stamp.startswith(f"{stamp.inode} {stamp.size} ")
            or progress.checksum != self._checksum(fd, start)
        ):
            raise OutdatedError  # It was not only appended to.
        entries, reached = progress.entries, _as_text(stamp)
        for offset, length, entry in scan(self._disk, fd, start, stamp.size):
            if entry.replaces and not self._withdraw(entry.replaces):
                self._withdraw_after(entry.replaces, fd, offset)
            # Version 1 has no ids: an entry is named by its position, as `numbered` does it.
            if hits := [*passages(entry if entry.id else replace(entry, id=f"{entries:08x}"))]:
                self._add(hits)
            position, entries = offset + length, entries + 1
            if position - start >= SLICE_BYTES:
                reached = f"{stamp.inode} in part"
                break
        self.bytes_read += position - start
        return Progress(reached, position, entries, self._checksum(fd, position))

    def _withdraw_after(self, message_id: str, fd: int, end: int) -> None:
        """For a message that is edited again, after a navigation has gone back to it."""
        ids = (entry.id for _, _, entry in scan(self._disk, fd, 0, end, attachments=False))
        any(map(self._withdraw, dropwhile(lambda each: each != message_id, ids)))

    def _checksum(self, fd: int, end: int) -> int:
        start = max(end - _CHECKED_BYTES, 0)
        return zlib.crc32(self._disk.read_at(fd, start, end - start))


class PassageIndex(PassageReader):
    """One session's index, wherever it is kept. A withdrawn passage keeps its place."""

    def search(self, query: str) -> list[Hit]:
        terms = terms_of(query)
        scored = ranking.scores(*self._places_of(terms), self._count())
        return packed(ranking.ranked(self._standing(scored), terms, scored))

    def around(self, reference: str) -> list[Hit]:
        """`reference` is a message's id, or a hit's place."""
        place = self._first_place(reference)
        if place is None and (number := _PLACE.fullmatch(reference)):
            place = int(number[1])
        if place is None or not self._standing([place]):
            return []
        return packed_around(
            self._standing(range(place - _AROUND_PLACES, place + _AROUND_PLACES)), place
        )

    @abstractmethod
    def _places_of(self, terms: Terms) -> tuple[list[list[int]], list[list[int]]]:
        """The newest `MAX_PLACES` of each phrase, and of each prefix, newest first."""

    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def _first_place(self, message_id: str) -> int | None: ...

    @abstractmethod
    def _hits(self, places: Collection[int]) -> list[Hit]: ...

    def _standing(self, places: Collection[int]) -> list[Hit]:
        return [hit for hit in self._hits(places) if hit.text]


def _as_text(stamp: Stamp) -> str:
    return " ".join(map(str, stamp))


def hashed(text: str) -> int:
    """A `BIGINT` that stands for `text`, which may be of any length."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
