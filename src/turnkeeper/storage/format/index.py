"""The shared transcript index: one full scan of a file serves every reader until it changes."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import trio
from msgspec.structs import replace

from turnkeeper.disk import FileReader, Stamp
from turnkeeper.storage.format.attachments import without_attachments
from turnkeeper.storage.format.reader import scan
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History, is_shown
from turnkeeper.transcript.parse import numbered, parse_entry
from turnkeeper.transcript.tree import active_branch

T = TypeVar("T")

MAX_CACHED_FILES = 64


class Place(NamedTuple):
    entry_id: str
    offset: int
    length: int


class _Outline:
    """Where in one file the shown entries of one branch are."""

    def __init__(self) -> None:
        self.scanning = trio.Lock()
        self.stamp: Stamp | None = None
        self.places: Sequence[Place] = ()


class TranscriptIndex:
    def __init__(self, disk: FileReader) -> None:
        self._disk = disk
        self._outlines: OrderedDict[tuple[str, str | None], _Outline] = OrderedDict()

    async def page(
        self,
        path: str,
        limit: int,
        offset: int,
        attachments: bool = True,
        leaf_id: str | None = None,
    ) -> History:
        """Of the active branch, or that of `leaf_id`. `offset` counts back from the newest."""

        def read(fd: int, places: Sequence[Place]) -> History:
            end = max(len(places) - offset, 0)
            start = max(end - limit, 0)
            entries = (read_entry(self._disk, fd, at, attachments) for at in places[start:end])
            return History(list(filter(None, entries)), start > 0, len(places))

        return await self._with_places(path, leaf_id, read) or History()

    async def offset_of(self, path: str, entry_id: str) -> int | None:
        """How many shown entries follow this one. `None` if the active branch does not show it."""

        def find(fd: int, places: Sequence[Place]) -> int | None:
            return next((n for n, at in enumerate(places[::-1]) if at.entry_id == entry_id), None)

        return await self._with_places(path, None, find)

    async def _with_places(
        self, path: str, leaf_id: str | None, job: Callable[[int, Sequence[Place]], T]
    ) -> T | None:
        """Run `job` off the loop, with the open file and its outline, if there is such a file."""
        outline = self._outlines.setdefault((path, leaf_id), _Outline())
        self._outlines.move_to_end((path, leaf_id))
        if len(self._outlines) > MAX_CACHED_FILES:
            self._outlines.popitem(last=False)

        def run() -> T | None:
            with suppress(FileNotFoundError), self._disk.opened(path, "read") as fd:
                if (stamp := self._disk.stamp(fd)) and stamp != outline.stamp:
                    links = read_links(self._disk, fd, stamp.size)
                    branch = active_branch(links, whole=True, leaf_id=leaf_id).entries
                    outline.places = [Place(link.id, *link.data) for link in branch if link.data]
                    outline.stamp = stamp
                return job(fd, outline.places)
            return None

        async with outline.scanning:
            return await self._disk.run(run)


def read_links(disk: FileReader, fd: int, size: int) -> Sequence[Entry]:
    """The shape of a file's tree. The `data` of a shown entry is its offset and length."""
    links = [
        replace(
            entry,
            message=None,
            content=None,
            summary=None,
            details=None,
            data=(offset, length) if is_shown(entry) else None,
        ).stored_as(b"")
        for offset, length, entry in scan(disk, fd, 0, size, attachments=False)
    ]
    return numbered(links)


def read_entry(disk: FileReader, fd: int, place: Place, attachments: bool) -> Entry | None:
    line = disk.read_at(fd, place.offset, place.length)
    entry = parse_entry(line if attachments else without_attachments(line))
    if entry and not entry.id:
        return replace(entry, id=place.entry_id).stored_as(entry.line)
    return entry
