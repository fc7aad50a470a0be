"""Making and removing lock files. All of this blocks, and several threads may call it at once.

A new file for each turn can cost the file system more than all the turn's other calls together. So
a runtime keeps *spares* in a folder of its own, and a lock file is a second name for one of them.

- A lock file never replaces another, and is `flock`ed before it says anything.
- A spare is used again only if we removed its second name ourselves. Any other is closed, so that
  a lock file which was left behind has no `flock` and counts as abandoned.
- No spare outlives its runtime, for the same reason.
"""

import errno
from collections import deque
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from turnkeeper.disk import Disk

MAX_SPARES = 256
_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
"""Links do not cross file systems, and some file systems have none."""


class LockFile(NamedTuple):
    """A lock file that this process has open."""

    fd: int
    spare_path: str | None = None


class LockFiles:
    """Without a `folder` for spares, each lock is a new file."""

    def __init__(self, disk: Disk, folder: str | None = None) -> None:
        self._disk, self._folder = disk, folder
        self._spares = deque[LockFile]()
        self._numbers = count()

    def make(self, path: str, claim: bytes) -> LockFile:
        """Raises `FileExistsError`. All claims must be of one length."""
        try:
            if self._folder:
                return self._link(self._spare(self._folder), path, claim)
        except FileExistsError:
            raise
        except OSError as error:
            if error.errno in _NO_LINKS:
                self._folder = None
        return self._create(path, claim)

    def remove(self, path: str, file: LockFile) -> None:
        """`path` must still name `file`. If this raises, the file is still open."""
        self._disk.remove(path)
        if file.spare_path and len(self._spares) < MAX_SPARES:
            self._spares.append(file)
        else:
            self.abandon(file)

    def abandon(self, file: LockFile) -> None:
        """Close a lock file that may still have its name."""
        self._disk.close(file.fd)
        if file.spare_path:
            with suppress(OSError):
                self._disk.remove(file.spare_path)

    def prepare(self) -> None:
        """Make the spares' folder now, because that syncs, and no sync may happen under a fence."""
        self.clear()
        if self._folder:
            with suppress(OSError):  # Each lock is a new file then.
                self._disk.make_folder(self._folder)

    def clear(self) -> None:
        """Remove the spares, and any that a crash has left. No lock may be made meanwhile."""
        while self._spares:
            self._disk.close(self._spares.pop().fd)
        with suppress(OSError):
            for name in self._disk.names(self._folder) if self._folder else ():
                self._disk.remove(f"{self._folder}/{name}")

    def _spare(self, folder: str) -> LockFile:
        with suppress(IndexError):
            return self._spares.pop()
        while True:
            with suppress(FileExistsError):
                path = f"{folder}/{next(self._numbers)}"
                return self._locked(LockFile(self._disk.open(path, "create-to-overwrite"), path))

    def _locked(self, spare: LockFile) -> LockFile:
        try:
            self._disk.try_lock(spare.fd)
        except Exception:
            self.abandon(spare)
            raise
        return spare

    def _link(self, spare: LockFile, path: str, claim: bytes) -> LockFile:
        assert spare.spare_path is not None
        try:
            self._disk.write_at(spare.fd, 0, claim)
            self._disk.link(spare.spare_path, path)
        except Exception:
            self.abandon(spare)
            raise
        return spare

    def _create(self, path: str, claim: bytes) -> LockFile:
        file = LockFile(self._disk.open(path, "create"))
        try:
            self._disk.try_lock(file.fd)  # Nobody tests the flock of a file that is still empty.
            self._disk.write(file.fd, claim)
        except Exception:
            self._disk.close(file.fd)
            self._disk.remove(path)
            raise
        return file
