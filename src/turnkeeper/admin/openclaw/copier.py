"""Copying files in from a directory that is in use. Nothing is overwritten. All of this blocks."""

import os
import stat
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path

from turnkeeper.disk import Disk
from turnkeeper.storage.backups import UNFINISHED

_LONGEST_HEADER = 64 * 1024
_CHUNK_BYTES = 1024 * 1024


class Copier:
    """Each file appears whole or not at all. Its name is durable once its folder is synced."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.count = 0
        self.skipped: dict[str, None] = {}
        """What could not be copied, and why."""

    def file(self, source: Path, target: Path, opening: Callable[[bytes], bytes] = bytes) -> None:
        """A link is copied as what it leads to, so that nothing here writes through it.

        `opening` may change the start of the file.
        """
        if os.path.lexists(target):
            return
        try:
            if not stat.S_ISREG((status := source.stat()).st_mode):
                self.skipped[f"{source}: not a plain file"] = None
                return
            reader = source.open("rb")
        except FileNotFoundError:
            return  # Renamed since it was listed, or a link to nowhere.
        except OSError as error:
            self.skipped[f"{source}: {error.strerror}"] = None
            return
        with reader:
            rest = iter(partial(reader.read, _CHUNK_BYTES), b"")
            chunks = chain([opening(reader.read(_LONGEST_HEADER))], rest)
            self._create(target, chunks, status.st_mtime_ns, status.st_mode & stat.S_IXUSR)

    def write(self, target: Path, data: bytes, modified_ms: int | None = None) -> None:
        """Make a file that holds `data`, unless there is one of that name."""
        if not os.path.lexists(target):
            self._create(target, [data], modified_ms and modified_ms * 1_000_000)

    def tree(self, source: Path, target: Path) -> None:
        for name in self.names(source):
            path = source / name
            if path.is_dir() and not path.is_symlink():
                self.tree(path, target / name)
            else:
                self.file(path, target / name)
        self.sync(target)

    def prompts_and_notes(self, source: Path, target: Path) -> None:
        """Copy all that Turnkeeper reads of a workspace."""
        for folder in ("", "memory"):
            for name in self.names(source / folder):
                if name.endswith(".md"):
                    self.file(source / folder / name, target / folder / name)
            self.sync(target / folder)

    def names(self, folder: Path) -> list[str]:
        try:
            return self._disk.names(str(folder))
        except OSError as error:
            self.skipped[f"{folder}: {error.strerror}"] = None
            return []

    def sync(self, folder: Path) -> None:
        if folder.is_dir():
            self._disk.sync_folder(str(folder))

    def _create(
        self, target: Path, chunks: Iterable[bytes], modified_ns: int | None, executable: int = 0
    ) -> None:
        self._disk.make_folder(str(target.parent))
        self._disk.remove(temporary := f"{target}{UNFINISHED}")
        with self._disk.opened(temporary, "create") as fd:
            for chunk in chunks:
                self._disk.write(fd, chunk)
            os.fchmod(fd, 0o600 | executable)
            if modified_ns:  # Maintenance takes a file's age from this.
                os.utime(fd, ns=(modified_ns, modified_ns))
            self._disk.sync(fd, temporary)
        self._disk.rename(temporary, str(target))
        self.count += 1
