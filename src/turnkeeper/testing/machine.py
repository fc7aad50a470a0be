"""A simulated computer: its files, its processes, and each step that they take on its disk."""

import errno
import random
from collections.abc import Callable
from itertools import count
from typing import Literal, NamedTuple

import trio

from turnkeeper.clock import Clock
from turnkeeper.testing.files import File, Files, os_error

Action = Literal[
    "stat",
    "list",
    "open",
    "read",
    "lock",
    "create",
    "write",
    "truncate",
    "rename",
    "remove",
    "commit",
    "sync",
]


class Step(NamedTuple):
    """One disk operation that is about to happen. A database takes a `commit`, then a `sync`."""

    pid: int
    action: Action
    path: str


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.alive = True
        self.scope = trio.CancelScope()
        """Is cancelled when it dies. Run its tasks within it."""
        self.descriptors: dict[int, tuple[File, str]] = {}
        self.frozen_until = 0.0

    def kill(self) -> None:
        """As `kill -9`: its locks go, and what it wrote stays in the page cache."""
        self.alive = False
        for fd in list(self.descriptors):
            self.close(fd)
        self.scope.cancel()

    def freeze(self, seconds: float) -> None:
        """Hold up its work on the disk. It keeps its locks."""
        self.frozen_until = trio.current_time() + seconds

    def close(self, fd: int) -> None:
        self.descriptors.pop(fd)[0].flocks.pop(fd, None)

    def require_alive(self) -> None:
        # An ordinary error, because the dead process's tasks still have to unwind.
        if not self.alive:
            raise OSError(errno.EIO, "The simulated process is dead")


class Machine:
    def __init__(self, clock: Clock, chance: random.Random) -> None:
        self.clock, self.chance = clock, chance
        self.files = Files(clock.now_ms, chance)
        self.processes: dict[int, Process] = {}
        self.watchers: list[Callable[[Step], None]] = []
        """Called before each step. One may raise `OSError`, kill a process or cut the power."""
        self.latency_seconds = 0.0
        """The longest that a job waits for the disk, and its caller for the result."""
        self.power_cuts = 0
        self.numbers = count(100)
        self._full_until = 0.0

    def spawn(self) -> Process:
        process = Process(next(self.numbers))
        self.processes[process.pid] = process
        return process

    def cut_power(self) -> None:
        """Every process dies, and what was not synced is lost, torn or kept, as the seed has it."""
        for process in self.processes.values():
            process.kill()
        self.power_cuts += 1
        self.files.cut_power()

    def fill_disk(self, seconds: float) -> None:
        """Writes fail with ENOSPC for the next `seconds`."""
        self._full_until = trio.current_time() + seconds

    def step(self, process: Process, action: Action, path: str, *, grows: bool = False) -> None:
        process.require_alive()
        step = Step(process.pid, action, path)
        for watcher in tuple(self.watchers):
            watcher(step)
            process.require_alive()
        if grows and trio.current_time() < self._full_until:
            raise os_error(errno.ENOSPC, path)
