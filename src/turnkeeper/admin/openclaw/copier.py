"""Copying files in from a directory that is in use. Nothing is overwritten. All of this blocks."""

import os
import re
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path

from turnkeeper.admin.row_repairs import repointed
from turnkeeper.disk import Disk
from turnkeeper.storage.backups import UNFINISHED
from turnkeeper.storage.format.kinds import read_name

_LONGEST_HEADER = 64 * 1024
_PATHS = re.compile(rb'("(?:parentSession|runtimeFile)"\s*:\s*)("(?:[^"\\]|\\.)*")')


class Copier:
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
            self._disk.make_folder(str(target.parent))
            self._disk.remove(temporary := f"{target}{UNFINISHED}")
            with self._disk.opened(temporary, "create") as fd:
                self._disk.write(fd, opening(reader.read(_LONGEST_HEADER)))
                while chunk := reader.read(1024 * 1024):
                    self._disk.write(fd, chunk)
                os.fchmod(fd, 0o600 | status.st_mode & stat.S_IXUSR)
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # Ages go by it.
                self._disk.sync(fd, temporary)
        self._disk.rename(temporary, str(target))
        self.count += 1

    def tree(self, source: Path, target: Path) -> None:
        for name in self._names(source):
            path = source / name
            if path.is_dir() and not path.is_symlink():
                self.tree(path, target / name)
            else:
                self.file(path, target / name)
        self._sync(target)

    def prompts_and_notes(self, source: Path, target: Path) -> None:
        """All that Turnkeeper reads of a workspace."""
        for folder in ("", "memory"):
            for name in self._names(source / folder):
                if name.endswith(".md"):
                    self.file(source / folder / name, target / folder / name)
            self._sync(target / folder)

    def sessions(self, source: Path, target: Path, retired: set[str]) -> None:
        """Not the store, and not the transcripts that have been `retired` here since last time."""
        for name in self._names(source):
            kind = read_name(name).kind
            if name == "skills-prompts":
                self.tree(source / name, target / name)
            elif kind != "other" and name not in retired:
                self.file(source / name, target / name, partial(_repointed, target))
        self._sync(target)

    def _names(self, folder: Path) -> list[str]:
        try:
            return self._disk.names(str(folder))
        except OSError as error:
            self.skipped[f"{folder}: {error.strerror}"] = None
            return []

    def _sync(self, folder: Path) -> None:
        if folder.is_dir():
            self._disk.sync_folder(str(folder))


def _repointed(folder: Path, opening: bytes) -> bytes:
    """A header names its parent, and a trajectory's pointer the trace, by whole paths."""
    end = len(opening) if opening.startswith(b"{\n") else opening.find(b"\n")
    return repointed(opening[:end], str(folder), _PATHS) + opening[end:]
