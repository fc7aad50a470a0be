"""Reading transcripts, backwards and only as far as needed. All of this blocks."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from turnkeeper import jsontext
from turnkeeper.disk import FileReader
from turnkeeper.storage.format.attachments import without_attachments
from turnkeeper.transcript.entries import MAX_LINE_BYTES, Entry, Header
from turnkeeper.transcript.history import History, is_shown
from turnkeeper.transcript.parse import numbered, parse_entry, parse_header
from turnkeeper.transcript.tree import Branch, active_branch

logger = logging.getLogger(__name__)

Enough = Callable[[Sequence[Entry]], bool]
"""Says whether the end of a branch is all that a reader needs."""

_Blocks = Iterator[tuple[int, list[bytes]]]

FIRST_READ_BYTES = 32 * 1024
SCAN_BYTES = 1024 * 1024
_ID_WITHIN_BYTES = 1024
_HIDDEN_LINES = 6  # About how many of a page's lines are not shown, such as changes of model.
# A thread that never waits makes every other one wait 5 ms after each of its system calls.
_LINES_BETWEEN_PAUSES, _PAUSE_SECONDS = 200, 0.0005


def read_tail(
    disk: FileReader,
    fd: int,
    size: int,
    enough: Enough,
    leaf_id: str | None = None,
    attachments: bool = True,
    likely_lines: int = 0,
) -> tuple[Branch, list[int]]:
    """The end of a branch, and the offsets of the lines on the way that cannot be read.

    Without `attachments`, only the entry `leaf_id` keeps the bytes of its pictures and documents.
    If `likely_lines` lines turn out to be enough, no more are parsed.
    """
    entries: list[Entry] = []
    damaged: list[int] = []
    leaf, next_look = jsontext.encode(leaf_id) if leaf_id else None, likely_lines * 4 // 5
    for offset, lines in _split_after(likely_lines, _blocks_of_lines(disk, fd, size)):
        is_whole, earlier = not offset, list[Entry]()
        for number, line in enumerate(lines, 1):
            if number % _LINES_BETWEEN_PAUSES == 0:
                time.sleep(_PAUSE_SECONDS)
            as_it_is = attachments or (leaf and leaf in line[:_ID_WITHIN_BYTES])
            if entry := parse_entry(line if as_it_is else without_attachments(line)):
                earlier.append(entry)
            if (not entry or (entry.type == "message" and not entry.message)) and line.strip():
                damaged.append(offset)
            offset += len(line) + 1
        entries = earlier + entries
        # Version 1 has no ids, and is read whole.
        if not is_whole and len(entries) >= next_look and all(entry.id for entry in entries):
            branch = active_branch(entries, whole=False, leaf_id=leaf_id)
            if branch.reaches_root or enough(branch.entries):
                return branch, damaged
            next_look = len(entries) * 5 // 4  # Looking after every block would be quadratic.
    return active_branch(numbered(entries), whole=True, leaf_id=leaf_id), damaged


def _split_after(count: int, blocks: _Blocks) -> _Blocks:
    """The same lines, with a block that ends after `count` of them.

    The block at the file's start stays whole, so that a short file is always read to its root.
    """
    for offset, lines in blocks:
        if offset and 0 < count < len(lines):
            earlier = lines[:-count]
            yield offset + sum(map(len, earlier)) + len(earlier), lines[-count:]
            yield offset, earlier
        else:
            yield offset, lines
        count -= len(lines)


def _blocks_of_lines(disk: FileReader, fd: int, size: int) -> _Blocks:
    """Whole lines, a block at a time from the file's end, with the offset of each block's first."""
    start, step = size, FIRST_READ_BYTES
    cut_line: list[bytes] = []  # The pieces of a line whose start has not been read yet.
    while start:
        end, start, step = start, max(start - step, 0), min(step * 2, SCAN_BYTES)
        data = disk.read_at(fd, start, end - start)
        if start and b"\n" not in data:
            # Of a line that is too long, enough is kept to know that it is.
            cut_line = [data, *cut_line[: MAX_LINE_BYTES // SCAN_BYTES]]
            continue
        lines = data.split(b"\n")
        lines[-1] = b"".join([lines[-1], *cut_line])
        cut_line = [lines.pop(0)] if start else []
        yield (start + len(cut_line[0]) + 1 if start else 0), lines


def read_tail_of(
    disk: FileReader,
    path: str,
    enough: Enough,
    leaf_id: str | None = None,
    attachments: bool = True,
    likely_lines: int = 0,
) -> Branch:
    """For readers, who take no lock: a last line that is still being written is passed over."""
    with suppress(FileNotFoundError), disk.opened(path, "read") as fd:
        if stamp := disk.stamp(fd):
            branch, damaged = read_tail(
                disk, fd, stamp.size, enough, leaf_id, attachments, likely_lines
            )
            if damaged or branch.orphans:
                _report_once(path, tuple(damaged), tuple(branch.orphans))
            return branch
    return Branch()


def read_newest(disk: FileReader, path: str, limit: int, attachments: bool = True) -> History:
    def enough(tail: Sequence[Entry]) -> bool:
        return len(tail) > limit and sum(map(is_shown, tail)) > limit

    branch = read_tail_of(disk, path, enough, None, attachments, limit + _HIDDEN_LINES)
    shown = list(filter(is_shown, branch.entries))
    return History(shown[-limit:], len(shown) > limit, len(shown) if branch.reaches_root else None)


def scan(
    disk: FileReader, fd: int, start: int, end: int, attachments: bool = True
) -> Iterator[tuple[int, int, Entry]]:
    """Each entry between two offsets, with its line's offset and length, in bounded memory."""
    offset, unfinished = start, list[bytes]()
    for position in range(start, end, SCAN_BYTES):
        chunk = disk.read_at(fd, position, min(SCAN_BYTES, end - position))
        *endings, rest = (chunk + b"\n" * (position + SCAN_BYTES >= end)).split(b"\n")
        for ending in endings:
            position += len(ending) + 1
            line = b"".join([*unfinished, ending])
            if entry := parse_entry(line if attachments else without_attachments(line)):
                yield offset, position - 1 - offset, entry
            offset, unfinished = position, []
        if position - offset <= MAX_LINE_BYTES + SCAN_BYTES:  # Past that, it is too long anyway.
            unfinished.append(rest)


def read_lines(disk: FileReader, path: str, offset: int) -> tuple[list[bytes], int]:
    """About `SCAN_BYTES` of whole lines from `offset` on, and the offset after them.

    Raises:
        FileNotFoundError: The file has been archived or removed.
    """
    pieces: list[bytes] = []
    with disk.opened(path, "read") as fd:
        while piece := disk.read_at(fd, offset, SCAN_BYTES):
            pieces.append(piece[: piece.rfind(b"\n") + 1] or piece)
            offset += len(pieces[-1])
            if pieces[-1].endswith(b"\n"):
                break
    return (b"".join(pieces).removesuffix(b"\n").split(b"\n") if pieces else []), offset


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
