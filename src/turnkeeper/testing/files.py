"""Files in memory, twice over: as programs see them, and as a power cut would leave them."""

import errno
import os
import random
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count

SECTOR_BYTES = 512


class File:
    def __init__(self, inode: int, modified_ns: int) -> None:
        self.inode, self.modified_ns = inode, modified_ns
        self.data = self.synced = b""
        self.flocks: dict[int, bool] = {}
        """Whether each descriptor's lock is shared."""


class Folder(File):
    def __init__(self, inode: int, modified_ns: int) -> None:
        super().__init__(inode, modified_ns)
        self.names: dict[str, File] = {}
        self.synced_names: dict[str, File] = {}


Place = tuple[Folder, str]
_Change = dict[Place, File | None]
"""A creation, a removal or a rename. It reaches the disk whole or not at all."""


def os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Files:
    """Promises only what POSIX does: a sync saves a file's bytes, or a folder's names."""

    def __init__(self, now_ms: Callable[[], int], chance: random.Random) -> None:
        self._now_ms, self._chance = now_ms, chance
        self._inodes = count(1)
        self._root = Folder(next(self._inodes), 0)
        self._unsynced: list[_Change] = []

    # For tests

    def read(self, path: str) -> bytes | None:
        file = self.find(path)
        return file.data if file else None

    def save(self, path: str, data: bytes) -> None:
        """Replace or make a file, and the folders above it, durably and at once."""
        file = self._make_durably(path, File)
        file.data = file.synced = data

    def under(self, folder: str, *, durable: bool = False) -> dict[str, bytes]:
        """Every file's bytes by path. With `durable`, only what no power cut can take."""
        return {
            path: file.synced if durable else file.data
            for path, file in _walk(self._root, "", durable)
            if path.startswith(f"{folder.rstrip('/')}/") and not isinstance(file, Folder)
        }

    def in_folder(self, folder: str, *, durable: bool = False) -> dict[str, bytes]:
        """As `under`, without the folders below."""
        found = self.find(folder, durable=durable)
        if not isinstance(found, Folder):
            return {}
        return {
            f"{folder}/{name}": file.synced if durable else file.data
            for name, file in (found.synced_names if durable else found.names).items()
            if not isinstance(file, Folder)
        }

    # For the disk

    def find(self, path: str, *, durable: bool = False) -> File | None:
        file: File | None = self._root
        for name in _names_in(path):
            if not isinstance(file, Folder):
                return None
            file = (file.synced_names if durable else file.names).get(name)
        return file

    def make(self, path: str, kind: type[File] = File) -> File:
        file = kind(next(self._inodes), self._now_ms() * 1_000_000)
        self._change({self._place(path): file})
        return file

    def change(self, file: File, data: bytes) -> None:
        file.data, file.modified_ns = data, self._now_ms() * 1_000_000

    def rename(self, path: str, new_path: str) -> None:
        if (file := self.find(path)) is None:
            raise os_error(errno.ENOENT, path)
        self._change({self._place(path): None, self._place(new_path): file})

    def link(self, path: str, new_path: str) -> None:
        if (file := self.find(path)) is None:
            raise os_error(errno.ENOENT, path)
        if self.find(new_path):
            raise os_error(errno.EEXIST, new_path)
        self._change({self._place(new_path): file})

    def remove(self, path: str) -> None:
        if isinstance(file := self.find(path), Folder):
            raise os_error(errno.EISDIR, path)
        if file:
            self._change({self._place(path): None})

    def sync(self, file: File) -> None:
        file.synced = file.data
        if isinstance(file, Folder):
            self._sync_names(lambda place: place[0] is file)

    def tear(self, file: File) -> None:
        """Leave all, none or the start of what was not synced, perhaps with sectors of zeros."""
        data, synced = file.data, file.synced
        if data == synced:
            return
        start = len(os.path.commonprefix([data, synced]))  # noqa: RUF071
        fate = self._chance.choice(("lost", "lost", "whole", "torn", "torn", "zeroed"))
        if fate in ("torn", "zeroed"):
            data = data[: self._chance.randint(start, len(data))]
        if fate == "zeroed":
            for sector in range(start - start % SECTOR_BYTES, len(data), SECTOR_BYTES):
                if self._chance.random() < 0.5:
                    first, end = max(sector, start), min(sector + SECTOR_BYTES, len(data))
                    data = data[:first] + bytes(end - first) + data[end:]
        file.data = file.synced = synced if fate == "lost" else data

    def cut_power(self) -> None:
        lost: set[Place] = set()
        for change in self._unsynced:
            if lost.isdisjoint(change) and self._chance.random() < 0.5:
                _apply(change, synced=True)
            else:
                lost.update(change)
        self._unsynced = []
        for _, file in _walk(self._root, "", durable=True):
            if isinstance(file, Folder):
                file.names = dict(file.synced_names)
            else:
                self.tear(file)

    def _place(self, path: str) -> Place:
        above, name = os.path.split(path)
        if not isinstance(folder := self.find(above), Folder):
            raise os_error(errno.ENOTDIR if folder else errno.ENOENT, path)
        return folder, name

    def _change(self, change: _Change) -> None:
        _apply(change, synced=False)
        self._unsynced.append(change)

    def _make_durably(self, path: str, kind: type[File]) -> File:
        if self.find(above := os.path.dirname(path)) is None:
            self._make_durably(above, Folder)
        file = self.make(path, kind)
        self._sync_names(self._place(path).__eq__)
        return file

    def _sync_names(self, is_wanted: Callable[[Place], bool]) -> None:
        """A change takes with it the earlier ones to the same names."""
        places: set[Place] = set()
        saved: list[_Change] = []
        left: list[_Change] = []
        for change in reversed(self._unsynced):
            if any(place in places or is_wanted(place) for place in change):
                places.update(change)
                saved.append(change)
            else:
                left.append(change)
        for change in reversed(saved):
            _apply(change, synced=True)
        self._unsynced = left[::-1]


@lru_cache(maxsize=256)
def _names_in(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))


def _apply(change: _Change, *, synced: bool) -> None:
    for (folder, name), file in change.items():
        names = folder.synced_names if synced else folder.names
        if file:
            names[name] = file
        else:
            names.pop(name, None)


def _walk(file: File, path: str, durable: bool) -> Iterator[tuple[str, File]]:
    yield path, file
    if isinstance(file, Folder):
        for name, child in (file.synced_names if durable else file.names).items():
            yield from _walk(child, f"{path}/{name}", durable)
