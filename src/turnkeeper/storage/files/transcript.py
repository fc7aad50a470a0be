"""A transcript file, as its writer sees it.

- Bytes are appended only under the lock's fence, and only if the file has the size and inode that
  this writer last saw. Otherwise the writer reads what others added, and links its entries again.
- A failed write is cut off again. After a torn line of someone else's, an append starts a new line.
- An append that wrote its entries and then failed can be repeated: they are not written twice.
- The first sync also syncs the folder, because whoever made the file may have died before that.
"""

import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from turnkeeper.errors import TranscriptRetiredError
from turnkeeper.storage.batches import Lanes
from turnkeeper.storage.files.lock import LockFactory, WriteLock
from turnkeeper.storage.format.lines import (
    RETIRED,
    Opening,
    appended,
    may_change_branch,
    start_of_append,
)
from turnkeeper.storage.format.reader import Enough, read_tail, report_damage
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry

logger = logging.getLogger(__name__)

_Lane = Callable[[Callable[[], bool]], Awaitable[bool]]


class FileTranscript:
    """See `Transcript`. With no `opening`, a file that is missing or retired is refused."""

    def __init__(
        self,
        path: str,
        lanes: Lanes,
        locks: LockFactory,
        opening: Opening | None,
        enough: Enough = covers_context,
    ) -> None:
        self.path = path
        self.context = Context()
        self.size_bytes = 0
        self.locked_at: float | None = None
        self._lanes, self._disk, self._clock = lanes, lanes.disk, locks.clock
        self._lock = WriteLock(path, locks, create=opening is not None)
        self._opening, self._enough = opening, enough
        self._inode: int | None = None
        self._ends_mid_line = False
        self._name_is_durable = False
        self._unconfirmed: dict[str, Entry] = {}  # Written by an append that went on to fail.
        self._acquisitions = 0

    async def lock(self) -> None:
        while not await self._behind_fence(self._lanes.quick, partial(self._write, b"")):
            await self._catch_up()

    async def append(
        self, entries: Sequence[Entry], *, sync: bool = True, release: bool = False
    ) -> Sequence[Entry]:
        written = [
            self._unconfirmed[entry.id] for entry in entries if entry.id in self._unconfirmed
        ]
        wanted = [entry for entry in entries if entry.id not in self._unconfirmed]
        while True:
            start = start_of_append(self.size_bytes, self._ends_mid_line, self._opening)
            lines = appended(start, wanted, self.context.leaf_id, self._clock.now_ms())
            linked = lines.entries
            job = partial(self._write, lines.data, linked, sync=sync, release=release)
            if await self._behind_fence(self._lanes.syncing if sync else self._lanes.quick, job):
                for entry in (*written, *linked):
                    del self._unconfirmed[entry.id]
                if may_change_branch(wanted):
                    self._inode = None  # The branch may have changed: read it again when next used.
                return [*written, *linked[len(start.entries) :]]
            await self._catch_up()

    async def release(self) -> None:
        self.locked_at = None
        if self._lock.fd >= 0:
            await self._lanes.quick(self._lock.release)

    async def rename(self, new_path: str) -> None:
        """Take the file away from under its name, and release it."""
        await self._lanes.syncing(partial(self._rename, new_path))
        self.locked_at = None

    async def _behind_fence(self, lane: _Lane, job: Callable[[], bool]) -> bool:
        try:
            return await lane(job)
        finally:
            if not self._lock.held:
                self.locked_at = None
            elif self._acquisitions != self._lock.acquisitions:
                self.locked_at, self._acquisitions = trio.current_time(), self._lock.acquisitions

    async def _catch_up(self) -> None:
        await self._disk.run(self._reload)
        last = self.context.entries[-1] if self.context.entries else None
        if last and last.custom_type == RETIRED and not self._opening:
            self._inode = None  # So that the next attempt is refused too.
            await self.release()
            raise TranscriptRetiredError(f"{self.path} has a successor, and takes no more entries.")

    # The rest runs off the loop.

    def _write(
        self,
        data: bytes,
        entries: Sequence[Entry] = (),
        *,
        sync: bool = False,
        release: bool = False,
    ) -> bool:
        """`False`, with nothing written, if the file is not as we last saw it."""
        stamp = self._lock.enter()
        try:
            if stamp.size != self.size_bytes or (stamp.size and stamp.inode != self._inode):
                return False
            if data:
                self._write_whole(data)
                self._inode, self._ends_mid_line = stamp.inode, False
                self.size_bytes += len(data)
                self.context = self.context.extended(entries)
                self._unconfirmed.update({entry.id: entry for entry in entries})
            if release:  # The sync needs no lock, and doing this now saves taking the fence again.
                self._lock.give_up()
        finally:
            self._lock.leave()
        try:
            if sync:
                self._sync()
        finally:
            if release:
                self._lock.close()
        return True

    def _sync(self) -> None:
        self._disk.sync(self._lock.fd, self.path)
        if not self._name_is_durable:  # Whoever made the file may have died before this.
            self._disk.make_folder(folder := os.path.dirname(self.path))
            self._disk.sync_folder(folder)
            self._name_is_durable = True

    def _write_whole(self, data: bytes) -> None:
        try:
            self._disk.write(self._lock.fd, data)
        except OSError:
            self._disk.truncate(self._lock.fd, self.size_bytes)
            raise

    def _reload(self) -> None:
        fd = self._lock.fd
        stamp = self._disk.stamp(fd)
        assert stamp is not None
        if stamp.size < self.size_bytes:
            logger.warning(
                "%s has shrunk from %d bytes to %d", self.path, self.size_bytes, stamp.size
            )
        branch, damaged = read_tail(self._disk, fd, stamp.size, self._enough)
        report_damage(self.path, branch, damaged)
        self._name_is_durable &= stamp.inode == self._inode
        self._ends_mid_line = stamp.size > 0 and self._disk.read_at(fd, stamp.size - 1, 1) != b"\n"
        self.context = Context.of(branch.entries)
        self._inode, self.size_bytes = stamp.inode, stamp.size

    def _rename(self, new_path: str) -> None:
        self._lock.enter()
        try:
            self._disk.rename(self.path, new_path)
        finally:
            self._lock.leave()
        self._lock.release()
        self._disk.sync_folder(os.path.dirname(self.path))
