"""The `Disk` of one process of a simulated machine."""

import errno
import os
import sqlite3
from collections.abc import Callable
from typing import TypeVar

import trio

from turnkeeper.disk import Disk, Mode, Stamp
from turnkeeper.testing.database import SimulatedDatabase
from turnkeeper.testing.files import File, Folder, os_error
from turnkeeper.testing.machine import Action, Machine

T = TypeVar("T")


class SimulatedDisk(Disk):
    """Each one is a new process. It uses no thread and no real file."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine, self._files = machine, machine.files
        self.process = machine.spawn()
        self.pid = self.process.pid

    @property
    def sync_seconds(self) -> float:
        return self._machine.latency_seconds

    async def _off_loop(self, job: Callable[[], T]) -> T:
        await self._lag()
        try:
            return job()
        finally:
            await self._lag()

    async def _lag(self) -> None:
        machine, process = self._machine, self.process
        if machine.latency_seconds and process.alive and machine.chance.random() < 0.3:
            await _wait_until(
                trio.current_time() + machine.chance.random() * machine.latency_seconds
            )
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()
        while process.frozen_until and process.alive and trio.current_time() < process.frozen_until:
            await _wait_until(process.frozen_until)

    def open(self, path: str, mode: Mode) -> int:
        self.process.require_alive()
        if file := self._files.find(path):
            if mode.startswith("create"):
                raise os_error(errno.EEXIST, path)
            self._machine.step(self.process, "open", path)
        elif "create" in mode:
            self._machine.step(self.process, "create", path, grows=self._maybe())
            file = self._files.make(path)
        else:
            raise os_error(errno.ENOENT, path)
        self.process.descriptors[fd := next(self._machine.numbers)] = (file, path)
        return fd

    def close(self, fd: int) -> None:
        if self.process.alive:
            self.process.close(fd)

    def read_at(self, fd: int, offset: int, count: int) -> bytes:
        file = self._step("read", fd)
        if isinstance(file, Folder):
            raise os_error(errno.EISDIR, self._opened(fd)[1])
        return file.data[offset : offset + count]

    def write(self, fd: int, data: bytes) -> None:
        self.write_at(fd, len(self._opened(fd)[0].data), data)

    def write_at(self, fd: int, offset: int, data: bytes) -> None:
        file, power_cuts = self._opened(fd)[0], self._machine.power_cuts

        def put(part: bytes) -> None:
            self._files.change(file, file.data[:offset] + part + file.data[offset + len(part) :])

        try:
            self._step("write", fd, grows=True)
        except OSError:
            if self._machine.power_cuts == power_cuts and data and self._maybe():
                put(data[: self._machine.chance.randrange(len(data))])
            raise
        put(data)

    def truncate(self, fd: int, size: int) -> None:
        file = self._step("truncate", fd)
        self._files.change(file, file.data[:size].ljust(size, b"\0"))

    def _sync(self, fd: int) -> None:
        file = self._opened(fd)[0]
        try:
            self._step("sync", fd, grows=file.data != file.synced and self._maybe())
        except OSError as error:
            if error.errno == errno.EIO and self.process.alive:
                self._files.tear(file)  # The kernel gives up on the pages, so no retry helps.
            raise
        self._files.sync(file)

    def try_lock(self, fd: int, *, shared: bool = False) -> bool:
        flocks = self._step("lock", fd).flocks
        if any(other != fd and not (shared and is_shared) for other, is_shared in flocks.items()):
            return False
        flocks[fd] = shared
        return True

    def unlock(self, fd: int) -> None:
        self._opened(fd)[0].flocks.pop(fd, None)

    def stamp(self, file: str | int) -> Stamp | None:
        if isinstance(file, str):
            self._machine.step(self.process, "stat", file)
        found = self._files.find(file) if isinstance(file, str) else self._opened(file)[0]
        return Stamp(found.inode, len(found.data), found.modified_ns) if found else None

    def rename(self, path: str, new_path: str) -> None:
        self._machine.step(self.process, "rename", path)
        self._files.rename(path, new_path)

    def link(self, path: str, new_path: str) -> None:
        self._machine.step(self.process, "create", new_path, grows=self._maybe())
        self._files.link(path, new_path)

    def remove(self, path: str) -> None:
        self._machine.step(self.process, "remove", path)
        self._files.remove(path)

    def names(self, folder: str) -> list[str]:
        self._machine.step(self.process, "list", folder)
        found = self._files.find(folder)
        return sorted(found.names) if isinstance(found, Folder) else []

    def _make_one_folder(self, path: str) -> None:
        self._machine.step(self.process, "create", path, grows=True)
        if self._files.find(path) is None:
            self._files.make(path, Folder)

    def connect(self, path: str, *, read_only: bool = False) -> sqlite3.Connection:
        with self.opened(path, "read" if read_only else "append-or-create") as fd:
            file = self._opened(fd)[0]
        if not (read_only or file.data):  # SQLite syncs the folder of its first log.
            self.sync_folder(os.path.dirname(path))
        return SimulatedDatabase(self._machine, self.process, path, file)

    def process_start(self, pid: int) -> int | None:
        process = self._machine.processes.get(pid)
        return pid if process and process.alive else None

    def _opened(self, fd: int) -> tuple[File, str]:
        self.process.require_alive()
        return self.process.descriptors[fd]

    def _step(self, action: Action, fd: int, *, grows: bool = False) -> File:
        file, path = self._opened(fd)
        self._machine.step(self.process, action, path, grows=grows)
        return file

    def _maybe(self) -> bool:
        return self._machine.chance.random() < 0.5


async def _wait_until(deadline: float) -> None:
    """Like work in a thread, this cannot be cancelled."""
    with trio.CancelScope(deadline=deadline, shield=True):
        await trio.sleep_forever()
