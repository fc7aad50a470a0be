"""`<transcript>.lock`: one writer at a time, across tasks and processes. All of this blocks.

- The *write lock* is the lock file, in OpenClaw's format. It is held for a whole turn, and another
  writer may take it over once it is stale or its holder is dead.
- The *fence* is a short `flock` on the transcript itself. A holder checks that the lock is still
  its own and writes while it has the fence, and a take-over needs the fence too. So no write can
  follow the loss of the lock. Nothing slow, such as a sync, happens under the fence.
- The holder also keeps an `flock` on the lock file. The kernel drops that when the holder dies, so
  a reused pid never passes for a live holder.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from turnkeeper import jsontext
from turnkeeper.clock import Clock
from turnkeeper.config.schema import WriteLockConfig
from turnkeeper.disk import Disk, Stamp
from turnkeeper.errors import SessionBusyError, TranscriptRetiredError
from turnkeeper.storage.files.lock_files import LockFile, LockFiles
from turnkeeper.transcript.entries import epoch_ms, iso_time

UNREADABLE_GRACE_MS = 5000
_MAX_LOCK_BYTES = 65_536


class Claim(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """What a lock file says."""

    pid: int
    created_at: str
    max_hold_ms: int | None = None
    starttime: int | None = None
    flock: bool = False
    """The holder is alive exactly as long as this file is `flock`ed."""


_CLAIM = msgspec.json.Decoder(Claim, strict=False)


class LockFactory:
    """Writes this process's lock files, and judges those of others."""

    def __init__(
        self, disk: Disk, clock: Clock, config: WriteLockConfig, spares_folder: str | None = None
    ) -> None:
        self.disk, self.clock, self.config = disk, clock, config
        self.files = LockFiles(disk, spares_folder)
        self._started = disk.process_start(disk.pid) or None

    def claim(self) -> bytes:
        created_at = iso_time(self.clock.now_ms())
        claim = Claim(self.disk.pid, created_at, self.config.max_hold_ms, self._started, True)
        return msgspec.json.format(msgspec.json.encode(claim))

    def refuse_if_held(self, path: str) -> None:
        """Raise `SessionBusyError` unless the lock file is absent, abandoned or stale."""
        with suppress(FileNotFoundError), self.disk.opened(path, "read") as fd:
            data = self.disk.read_at(fd, 0, _MAX_LOCK_BYTES)
            try:
                claim = jsontext.decode(data, _CLAIM)
            except msgspec.DecodeError:
                claim = None
            stamp = self.disk.stamp(fd)
            modified_ms = stamp.modified_ns // 1_000_000 if stamp else 0
            age_ms = self.clock.now_ms() - ((claim and epoch_ms(claim.created_at)) or modified_ms)
            if age_ms > self.config.stale_ms:
                return
            # An empty one was left by a crash: a live writer fills it in while it has the fence.
            if claim is None and data.strip(b"\0") and age_ms < UNREADABLE_GRACE_MS:
                raise SessionBusyError(f"The session is busy: {path} cannot be read.", None)
            if claim and self._is_alive(claim, fd):
                message = f"The session is busy: process {claim.pid} holds {path}."
                raise SessionBusyError(message, claim.pid)

    def other_holders(self, transcripts: Mapping[str, str]) -> dict[str, int]:
        """Of transcripts' paths by key, those that another process has locked, with its id."""
        holders = {}
        for key, path in transcripts.items():
            try:
                self.refuse_if_held(f"{path}.lock")
            except SessionBusyError as error:
                if error.holder_pid and error.holder_pid != self.disk.pid:
                    holders[key] = error.holder_pid
        return holders

    def _is_alive(self, claim: Claim, fd: int) -> bool:
        if not self.disk.try_lock(fd, shared=True):
            return True
        if claim.flock or claim.pid == self.disk.pid or claim.pid <= 0:
            return False
        return is_running(self.disk, claim.pid, claim.starttime)


def is_running(disk: Disk, pid: int, start: int | None) -> bool:
    """Pids are reused, so a process is known by its start as well."""
    actual = disk.process_start(pid)
    return actual is not None and (not actual or not start or actual == start)


class WriteLock:
    """One writer's lock on one transcript, and its descriptor for writing to it."""

    def __init__(self, path: str, locks: LockFactory, *, create: bool) -> None:
        self.path, self._lock_path = path, f"{path}.lock"
        self._locks, self._disk, self._create = locks, locks.disk, create
        self.fd = -1
        self._inode = 0
        self._file: LockFile | None = None
        self._lock_stamp: Stamp | None = None
        self.acquisitions = 0

    @property
    def held(self) -> bool:
        return self._file is not None

    def enter(self) -> Stamp:
        """Take the fence, and the lock if it is not held. Returns the transcript's stamp.

        Nothing that can be slow, such as a sync, may come before `leave`.
        """
        if not self.held and self._disk.stamp(self._lock_path):
            self._locks.refuse_if_held(self._lock_path)  # A waiter must not take the fence.
        try:
            stamp = self._fence()
            try:
                if not self._is_mine():
                    self._acquire()
            except BaseException:
                self.leave()
                raise
        except BaseException:
            if not self.held:
                self.close()
            raise
        return stamp

    def leave(self) -> None:
        self._disk.unlock(self.fd)

    def give_up(self) -> None:
        """Remove the lock file, between `enter` and `leave`. The transcript stays open."""
        assert self._file is not None
        self._locks.files.remove(self._lock_path, self._file)
        self._file = None

    def release(self) -> None:
        """Remove the lock file. If the fence is busy the file stays, unlocked, and is stale."""
        try:
            if self.held and self._disk.try_lock(self.fd):
                try:
                    if self._is_mine():
                        self.give_up()
                finally:
                    self.leave()
        finally:
            self.close()

    def close(self) -> None:
        self._forget_lock()
        self._close_transcript()

    def _fence(self) -> Stamp:
        for _ in range(3):
            if self.fd < 0:
                self._open_transcript()
            if not self._disk.try_lock(self.fd):
                break
            stamp = self._disk.stamp(self.path)
            if stamp and stamp.inode == self._inode:
                return stamp
            self.leave()  # The file was renamed or replaced while we had it open.
            self.release()
        self._forget_if_taken()
        raise SessionBusyError(f"The session is busy: another writer is in {self.path}.", None)

    def _forget_if_taken(self) -> None:
        if self.held and self._disk.stamp(self._lock_path) != self._lock_stamp:
            self._forget_lock()
        if not self.held:
            self._locks.refuse_if_held(self._lock_path)  # To name the holder, if there is one.

    def _open_transcript(self) -> None:
        try:
            self.fd = self._disk.open(self.path, "append-or-create" if self._create else "append")
        except FileNotFoundError:
            if not self._create:
                raise TranscriptRetiredError(f"There is no transcript at {self.path}.") from None
            self._disk.make_folder(os.path.dirname(self.path))
            self.fd = self._disk.open(self.path, "append-or-create")
        stamp = self._disk.stamp(self.fd)
        self._inode = stamp.inode if stamp else 0

    def _is_mine(self) -> bool:
        return self.held and self._disk.stamp(self._lock_path) == self._lock_stamp

    def _acquire(self) -> None:
        self._forget_lock()
        files, claim = self._locks.files, self._locks.claim()
        try:
            self._file = files.make(self._lock_path, claim)
        except FileExistsError:
            self._locks.refuse_if_held(self._lock_path)
            self._disk.remove(self._lock_path)
            self._file = files.make(self._lock_path, claim)
        self._lock_stamp = self._disk.stamp(self._file.fd)
        self.acquisitions += 1

    def _forget_lock(self) -> None:
        if file := self._file:
            self._file = None
            self._locks.files.abandon(file)

    def _close_transcript(self) -> None:
        if self.fd >= 0:
            fd, self.fd = self.fd, -1
            self._disk.close(fd)
