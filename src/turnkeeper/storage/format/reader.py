"""Reading transcripts, backwards and only as far as needed. All of this blocks."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from turnkeeper.disk import FileReader
from turnkeeper.transcript.entries import MAX_LINE_BYTES, Entry, Header
from turnkeeper.transcript.history import History, is_shown
from turnkeeper.transcript.parse import numbered, parse_entry, parse_header
from turnkeeper.transcript.tree import Branch, active_branch

logger = logging.getLogger(__name__)

Enough = Callable[[Sequence[Entry]], bool]
"""Says whether the end of a branch is all that a reader needs."""


FIRST_READ_BYTES = 32 * 1024
SCAN_BYTES = 1024 * 1024
# A thread that never waits makes every other one wait 5 ms after each of its system calls.
_LINES_BETWEEN_PAUSES, _PAUSE_SECONDS = 200, 0.0005


def read_tail(
    disk: FileReader, fd: int, size: int, enough: Enough, leaf_id: str | None = None
) -> tuple[Branch, list[int]]:
    """The end of a branch, and the offsets of the lines on the way that cannot be read."""
    entries: list[Entry] = []
    damaged: list[int] = []
    start, cut_line, step = size, b"", FIRST_READ_BYTES
    while start:
        end, start, step = start, max(start - step, 0), min(step * 2, MAX_LINE_BYTES)
        lines = (disk.read_at(fd, start, end - start) + cut_line).split(b"\n")
        cut_line = lines.pop(0) if start else b""
        offset = start + len(cut_line) + bool(start)
        cut_line = cut_line[: MAX_LINE_BYTES + 1]  # Enough to know that it is too long.
        earlier: list[Entry] = []
        for number, line in enumerate(lines, 1):
            if number % _LINES_BETWEEN_PAUSES == 0:
                time.sleep(_PAUSE_SECONDS)
            if entry := parse_entry(line):
                earlier.append(entry)
            if line.strip() and (not entry or (entry.type == "message" and not entry.message)):
                damaged.append(offset)
            offset += len(line) + 1
        entries = earlier + entries
        if start and all(entry.id for entry in entries):  # Version 1 has none: it is read whole.
            branch = active_branch(entries, whole=False, leaf_id=leaf_id)
            if branch.reaches_root or enough(branch.entries):
                return branch, damaged
    return active_branch(numbered(entries), whole=True, leaf_id=leaf_id), damaged


def read_tail_of(disk: FileReader, path: str, enough: Enough, leaf_id: str | None = None) -> Branch:
    """For readers, who take no lock: a last line that is still being written is passed over."""
    with suppress(FileNotFoundError), disk.opened(path, "read") as fd:
        if stamp := disk.stamp(fd):
            branch, damaged = read_tail(disk, fd, stamp.size, enough, leaf_id)
            if damaged or branch.orphans:
                _report_once(path, tuple(damaged), tuple(branch.orphans))
            return branch
    return Branch()


def read_newest(disk: FileReader, path: str, limit: int) -> History:
    branch = read_tail_of(disk, path, lambda tail: sum(map(is_shown, tail)) > limit)
    shown = list(filter(is_shown, branch.entries))
    return History(shown[-limit:], len(shown) > limit, len(shown) if branch.reaches_root else None)


def scan(disk: FileReader, fd: int, start: int, end: int) -> Iterator[tuple[int, int, Entry]]:
    """Each entry between two offsets, with its line's offset and length, in bounded memory."""
    offset, unfinished = start, list[bytes]()
    for position in range(start, end, SCAN_BYTES):
        chunk = disk.read_at(fd, position, min(SCAN_BYTES, end - position))
        *endings, rest = (chunk + b"\n" * (position + SCAN_BYTES >= end)).split(b"\n")
        for ending in endings:
            position += len(ending) + 1
            if entry := parse_entry(b"".join([*unfinished, ending])):
                yield offset, position - 1 - offset, entry
            offset, unfinished = position, []
        if position - offset <= MAX_LINE_BYTES + SCAN_BYTES:  # Past that, it is too long anyway.
            unfinished.append(rest)


def read_header(disk: FileReader, path: str) -> Header | None:
    with suppress(FileNotFoundError), disk.opened(path, "read") as fd:
        return parse_header(disk.read_at(fd, 0, FIRST_READ_BYTES).lstrip().partition(b"\n")[0])
    return None


@lru_cache(maxsize=256)
def _report_once(path: str, damaged: tuple[int, ...], orphans: tuple[str, ...]) -> None:
    """Readers come back to the same file again and again."""
    report_damage(path, Branch(orphans=orphans), list(damaged))


def report_damage(path: str, branch: Branch, damaged: list[int]) -> None:
    if damaged:
        logger.warning(
            "%s: %d damaged line(s) are kept but passed over; the first is at byte %d",
            path,
            len(damaged),
            min(damaged),
        )
    if branch.orphans:
        logger.warning(
            "%s: the parent of entry %r is missing; it is read as following the entry before it",
            path,
            branch.orphans[0],
        )
