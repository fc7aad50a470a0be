"""Every file operation, lock, process check and thread hop, in one class that a test can replace.

- A job that `Disk.run` has started runs to its end, whatever is cancelled.
- After one failed sync, every later sync fails: the kernel may have dropped the data, and a second
  sync would not say so. A full disk is not such a failure.
- A new file's name is durable only once its folder is synced.
- A forked child keeps none of its parent's files or locks, and cannot use its parent's `Disk`.
"""

import errno
import fcntl
import os
import sqlite3
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from time import perf_counter
from typing import Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

import trio

from turnkeeper.errors import DiskFullError, InvalidRequestError, StorageError
from turnkeeper.tasks import wait_until_rescheduled

T = TypeVar("T")

Mode = Literal[
    "read", "read-link", "append", "append-or-create", "create", "overwrite", "create-to-overwrite"
]
_FLAGS: dict[Mode, int] = {
    "read": os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK,
    "read-link": os.O_RDONLY | os.O_NONBLOCK,
    "append": os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW,
    "append-or-create": os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_CREAT,
    "create": os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL,
    "overwrite": os.O_RDWR,
    "create-to-overwrite": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}
_REMEMBERED_FOLDERS = 4096
_BYTES_A_SYNC = 4 * 1024 * 1024  # Every other sync on the disk waits behind a large one.
_OLDEST_SQLITE = (3, 35)  # The first with RETURNING.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


_open_files: set[int] = set()
"""The descriptors of every `Disk` in this process."""
_forks = 0
"""How many forks separate this process from the one that imported this module."""


def _leave_the_parents_files() -> None:
    """An `flock` lasts while any process has the file open, so a forked child must drop its copy.

    Each descriptor then reads the null device. If it were closed, its number could be reused, and
    the object that still holds that number would close someone else's file.
    """
    global _forks
    _forks += 1
    if _open_files:
        null = os.open(os.devnull, os.O_RDONLY)
        while _open_files:
            os.dup2(null, _open_files.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_leave_the_parents_files)


@contextmanager
def kept_from_children(fd: int) -> Iterator[None]:
    """Within the block, a forked child does not keep `fd`, as it keeps no file of a `Disk`."""
    _open_files.add(fd)
    try:
        yield
    finally:
        _open_files.discard(fd)


def forked_error() -> InvalidRequestError:
    """The error for using, in a forked child, something that its parent opened."""
    return InvalidRequestError(
        "This was opened before the process forked, and works only in the parent. Open it after "
        "the fork, or reach the parent's runtime through its gateway."
    )


class Stamp(NamedTuple):
    """Changes when a file does."""

    inode: int
    size: int
    modified_ns: int


class FileReader(Protocol):
    """The part of `Disk` that reading transcripts needs. A database implements it too."""

    async def run(self, job: Callable[[], T]) -> T: ...

    def opened(self, path: str, mode: Mode) -> AbstractContextManager[int]: ...

    def stamp(self, file: str | int) -> Stamp | None: ...

    def read_at(self, fd: int, offset: int, count: int) -> bytes: ...

    def names(self, folder: str) -> list[str]: ...


class Disk:
    """The real one. Only `run` is async; the rest block, and are for the jobs that it runs."""

    def __init__(self) -> None:
        self.pid, self._forks = os.getpid(), _forks
        self.failure: StorageError | None = None
        """Set by a failed sync. The kernel may have dropped data, so nothing more is promised."""
        self.failed = trio.Event()
        self._durable_folders: set[str] = set()
        self._threads = trio.CapacityLimiter(32)
        self._syncs = deque([0.0], maxlen=32)

    @property
    def sync_seconds(self) -> float:
        """The lower quartile of recent sync times. Slower ones include waits for the GIL."""
        latest = sorted(self._syncs.copy())
        return latest[len(latest) // 4]

    async def run(self, job: Callable[[], T]) -> T:
        """Run `job` off the loop, and to its end: a write is never abandoned."""
        if self._forks != _forks:
            raise forked_error()
        try:
            return await self._off_loop(partial(self.attempt, job))
        finally:
            if self.failure:
                self.failed.set()

    @trio.lowlevel.enable_ki_protection
    async def _off_loop(self, job: Callable[[], T]) -> T:
        """As a shielded `trio.to_thread.run_sync`, which costs more than most of these jobs do."""
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
        try:
            self._threads.acquire_nowait()
        except trio.WouldBlock:
            with trio.CancelScope(shield=True):
                await self._threads.acquire()
        try:
            wake = partial(token.run_sync_soon, trio.lowlevel.reschedule, task)
            trio.lowlevel.start_thread_soon(partial(copy_context().run, job), wake)
            result: T = await wait_until_rescheduled()
            return result
        finally:
            self._threads.release()

    def attempt(self, job: Callable[[], T]) -> T:
        """Call `job`, and put the system's errors in our own terms."""
        try:
            return job()
        except (OSError, sqlite3.Error) as error:
            raise self.translated(error) from error

    def result_of(self, job: Callable[[], object]) -> object:
        """What `attempt` returns or raises, for a job whose error must not reach the others."""
        try:
            return self.attempt(job)
        except Exception as error:
            return error

    def translated(self, error: Exception) -> Exception:
        """Our error for one of the system's or SQLite's. Any other is returned as it is."""
        if isinstance(error, OSError):
            where = f" ({error.filename})" if error.filename else ""
            if error.errno in _NO_SPACE:
                return DiskFullError(f"The disk is full{where}.")
            reason = "Symbolic links are not followed" if error.errno == errno.ELOOP else None
            return StorageError(f"{reason or error.strerror}{where}.")
        if isinstance(error, sqlite3.Error):
            name = getattr(error, "sqlite_errorname", "")
            if name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
                return DiskFullError("The disk is full.")
            if name.endswith("FSYNC"):
                return self._fail("a database", error)
            return StorageError(f"A database in the state directory failed: {error}.")
        return error

    def open(self, path: str, mode: Mode) -> int:
        _open_files.add(fd := os.open(path, _FLAGS[mode], 0o600))
        return fd

    def close(self, fd: int) -> None:
        _open_files.discard(fd)
        os.close(fd)

    def read_at(self, fd: int, offset: int, count: int) -> bytes:
        return os.pread(fd, count, offset)

    def write(self, fd: int, data: bytes) -> None:
        written = os.write(fd, data)
        while written < len(data):
            written += os.write(fd, memoryview(data)[written:])

    def write_at(self, fd: int, offset: int, data: bytes) -> None:
        """For a file that was opened to overwrite."""
        written = os.pwrite(fd, data, offset)
        while written < len(data):
            written += os.pwrite(fd, memoryview(data)[written:], offset + written)

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int, path: str, tolerated: Container[int | None] = ()) -> None:
        if self.failure:
            raise self.failure
        try:
            started = perf_counter()
            self._sync(fd)
            self._syncs.append(perf_counter() - started)
        except OSError as error:
            if error.errno in _NO_SPACE:
                raise
            if error.errno not in tolerated:
                raise self._fail(path, error) from error

    def _sync(self, fd: int) -> None:
        if sys.platform == "darwin":
            try:
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno in (errno.EIO, *_NO_SPACE):
                    raise  # A second sync could succeed, though the data was dropped.
                os.fsync(fd)  # Network and FUSE volumes lack the full sync. SQLite does the same.
        else:
            os.fdatasync(fd)

    def sync_folder(self, path: str) -> None:
        with self.opened(path, "read-link") as fd:
            self.sync(fd, path)

    def try_lock(self, fd: int, *, shared: bool = False) -> bool:
        """Take the kernel's lock on an open file. It ends with the process."""
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)

    def stamp(self, file: str | int) -> Stamp | None:
        """Of a path or an open file; `None` if there is no such file."""
        try:
            status = os.stat(file)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)

    def rename(self, path: str, new_path: str) -> None:
        os.replace(path, new_path)

    def link(self, path: str, new_path: str) -> None:
        """Give a file a second name. Raises `FileExistsError` if that is taken."""
        os.link(path, new_path)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _make_one_folder(self, path: str) -> None:
        os.makedirs(path, 0o700, exist_ok=True)

    def connect(self, path: str, *, read_only: bool = False) -> sqlite3.Connection:
        """A SQLite database whose commits are durable. Raises `StorageError` if SQLite is old."""
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StorageError(
                f"Turnkeeper needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this "
                f"Python has {sqlite3.sqlite_version}. Use a Python with a newer one, such as "
                "that of `uv python install`."
            )
        if read_only:
            # With no log to read, do not make SQLite create one.
            access = "mode=ro" if self.stamp(f"{path}-wal") else "immutable=1"
            return sqlite3.connect(
                f"file:{quote(path)}?{access}", uri=True, check_same_thread=False
            )
        if self.stamp(path) is None:  # SQLite would make it readable by all.
            self.close(self.open(path, "append-or-create"))
            self.sync_folder(os.path.dirname(path))
        # Each size of batch is a statement of its own, and a large one takes 100 kB.
        database = sqlite3.connect(path, check_same_thread=False, cached_statements=24)
        try:
            database.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;"
                "PRAGMA secure_delete=ON"
            )
        except BaseException:
            database.close()
            raise
        return database

    def process_start(self, pid: int) -> int | None:
        """A live process's start in clock ticks, or 0 where the system does not say."""
        try:
            if sys.platform == "linux":
                with open(f"/proc/{pid}/stat", "rb") as file:
                    state, *fields = file.read().rpartition(b")")[2].split()
                return None if state in b"ZX" else int(fields[18])
            os.kill(pid, 0)
        except (FileNotFoundError, ProcessLookupError, OverflowError):
            return None
        except PermissionError:
            pass
        return 0

    # The rest is made of the above.

    @contextmanager
    def opened(self, path: str, mode: Mode) -> Iterator[int]:
        fd = self.open(path, mode)
        try:
            yield fd
        finally:
            self.close(fd)

    def read(self, path: str, mode: Mode = "read") -> tuple[bytes, Stamp] | None:
        """A whole file, and its stamp from before it was read."""
        with suppress(FileNotFoundError), self.opened(path, mode) as fd:
            if stamp := self.stamp(fd):
                return self.read_at(fd, 0, stamp.size), stamp
        return None

    def write_new(self, path: str, chunks: Iterable[bytes]) -> None:
        """Make a file and sync it, or leave none. Its name is durable once its folder is synced."""
        with self.opened(path, "create") as fd:
            try:
                unsynced = 0
                for chunk in chunks:
                    if unsynced > _BYTES_A_SYNC:
                        self.sync(fd, path)
                        unsynced = 0
                    self.write(fd, chunk)
                    unsynced += len(chunk)
                self.sync(fd, path)
            except Exception:
                self.remove(path)
                raise

    def make_folder(self, path: str) -> None:
        """Make a private folder, and those above it, durably.

        A folder that exists is synced too: whoever made it may have died before the sync.
        """
        exists, parent = self.stamp(path) is not None, os.path.dirname(path)
        if (exists and path in self._durable_folders) or parent == path:
            return
        self.make_folder(parent)
        if exists:
            self._sync_if_possible(parent)
        else:
            self._make_one_folder(path)
            self.sync_folder(parent)
        if len(self._durable_folders) >= _REMEMBERED_FOLDERS:
            self._durable_folders.clear()
        self._durable_folders.add(path)

    def _sync_if_possible(self, folder: str) -> None:
        """Folders above the state directory need not be ours to read, or on a disk at all."""
        with suppress(PermissionError), self.opened(folder, "read-link") as fd:
            self.sync(fd, folder, tolerated=(errno.EINVAL, errno.EROFS, errno.ENOTSUP, errno.EBADF))

    def _fail(self, what: str, error: Exception) -> StorageError:
        self.failure = StorageError(
            f"Could not sync {what}: {error}. Stopping, as the disk may have dropped what it held."
        )
        return self.failure
