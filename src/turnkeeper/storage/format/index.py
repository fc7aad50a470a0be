"""The shared transcript index: one full scan of a file serves every reader until it changes."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio
from msgspec.structs import replace

from turnkeeper.disk import FileReader, Stamp
from turnkeeper.storage.format.attachments import without_attachments
from turnkeeper.storage.format.reader import scan
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History, is_shown
from turnkeeper.transcript.parse import numbered, parse_entry
from turnkeeper.transcript.tree import active_branch

MAX_CACHED_FILES = 64


class Place(NamedTuple):
    entry_id: str
    offset: int
    length: int


class _Outline:
    """Where in one file the shown entries of the active branch are."""

    def __init__(self) -> None:
        self.scanning = trio.Lock()
        self.stamp: Stamp | None = None
        self.places: Sequence[Place] = ()


class TranscriptIndex:
    def __init__(self, disk: FileReader) -> None:
        self._disk = disk
        self._outlines: OrderedDict[str, _Outline] = OrderedDict()

    async def page(self, path: str, limit: int, offset: int, attachments: bool = True) -> History:
        """`offset` counts back from the newest."""
        outline = self._outlines.setdefault(path, _Outline())
        self._outlines.move_to_end(path)
        if len(self._outlines) > MAX_CACHED_FILES:
            self._outlines.popitem(last=False)
        async with outline.scanning:
            return await self._disk.run(
                partial(self._page, outline, path, limit, offset, attachments)
            )

    def _page(
        self, outline: _Outline, path: str, limit: int, offset: int, attachments: bool
    ) -> History:
        with suppress(FileNotFoundError), self._disk.opened(path, "read") as fd:
            if (stamp := self._disk.stamp(fd)) and stamp != outline.stamp:
                outline.places, outline.stamp = self._scan(fd, stamp.size), stamp
            end = max(len(outline.places) - offset, 0)
            start = max(end - limit, 0)
            read = (self._read(fd, at, attachments) for at in outline.places[start:end])
            entries = list(filter(None, read))
            return History(entries, start > 0, len(outline.places))
        return History()

    def _scan(self, fd: int, size: int) -> list[Place]:
        links = [
            # Only the tree's shape is kept, with the place as the payload.
            replace(
                entry,
                message=None,
                content=None,
                summary=None,
                details=None,
                data=(offset, length) if is_shown(entry) else None,
            ).stored_as(b"")
            for offset, length, entry in scan(self._disk, fd, 0, size, attachments=False)
        ]
        branch = active_branch(numbered(links), whole=True)
        return [Place(link.id, *link.data) for link in branch.entries if link.data]

    def _read(self, fd: int, place: Place, attachments: bool) -> Entry | None:
        line = self._disk.read_at(fd, place.offset, place.length)
        entry = parse_entry(line if attachments else without_attachments(line))
        if entry and not entry.id:
            return replace(entry, id=place.entry_id).stored_as(entry.line)
        return entry
