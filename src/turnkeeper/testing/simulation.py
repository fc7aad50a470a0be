"""Running a test on a simulated machine, so that one seed always gives the same events."""

import errno
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, NamedTuple, TypeVar, get_args
from unittest.mock import patch

import trio
import trio.testing

from turnkeeper.config.load import load_config
from turnkeeper.config.schema import Config
from turnkeeper.runtime.opening import open_runtime
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.testing.asyncio_guard import refusing_asyncio
from turnkeeper.testing.clock import FakeClock
from turnkeeper.testing.disk import SimulatedDisk
from turnkeeper.testing.files import os_error
from turnkeeper.testing.machine import Machine, Process, Step

T = TypeVar("T")

Fault = Literal["kill", "power-cut", "disk-full", "io-error"]

STATE_DIR = "/simulated/state"
FULL_SECONDS = 2


class _Countdown(NamedTuple):
    step: int
    action: Callable[[Step], None]


class Simulation(Machine):
    """What `simulate` hands to a test."""

    state_dir = STATE_DIR
    clock: FakeClock

    def __init__(self, seed: int) -> None:
        super().__init__(FakeClock(seed=seed), random.Random(f"machine {seed}"))
        self.random = random.Random(f"test {seed}")
        """For the test's own choices."""
        self.process: Process | None = None
        """That of the latest runtime."""
        self.steps = 0
        """How many the runtimes have taken on the disk."""
        self._runtime_pids: set[int] = set()
        self._countdowns: list[_Countdown] = []
        self.watchers.append(self._count_down)

    @asynccontextmanager
    async def open_runtime(
        self,
        *,
        config: Config | Mapping[str, Any] | None = None,
        disk: SimulatedDisk | None = None,
        **options: Any,
    ) -> AsyncIterator[Runtime]:
        """Open a runtime in a new simulated process. If that dies, the block ends quietly.

        Args:
            config: The settings. No file and no variable is read.
            disk: A new `SimulatedDisk`, to know the process before it starts.
            **options: The other keywords of `turnkeeper.open_runtime`.

        Yields:
            The `Runtime`.

        Raises:
            ProcessLookupError: The process died before the block began.
        """
        disk, began = disk or SimulatedDisk(self), False
        self.process = process = disk.process
        self._runtime_pids.add(process.pid)
        if not isinstance(config, Config):
            config = load_config(STATE_DIR, config, environ={})
        opening = open_runtime(config=config, clock=self.clock, disk=disk, **options)
        try:
            with running(process):
                async with opening as runtime:
                    process.require_alive()
                    began = True
                    yield runtime
        finally:
            self.disarm()
        if not began:
            raise ProcessLookupError("The simulated process died while the runtime was starting.")

    def kill(self) -> None:
        """`kill -9` the runtime."""
        if self.process:
            self.process.kill()

    def inject(self, fault: Fault, *, after_steps: int = 0) -> None:
        """Have a fault hit a later disk operation. If the runtime stops first, nothing happens.

        Args:
            fault: What happens. A disk stays full for two seconds.
            after_steps: How many operations the runtime completes before that one.

        Raises:
            ValueError: There is no such fault.
        """
        if fault not in get_args(Fault):
            raise ValueError(f"A fault is one of {', '.join(get_args(Fault))}, not {fault!r}.")
        self.at_step(after_steps, lambda step: self.strike(fault, step))

    def at_step(self, after_steps: int, action: Callable[[Step], None]) -> None:
        """As `inject`, with any action."""
        self._countdowns.append(_Countdown(self.steps + after_steps, action))

    def disarm(self) -> None:
        """Call off the faults that have not hit yet."""
        self._countdowns = []

    def strike(self, fault: Fault, step: Step) -> None:
        """For a watcher: have `fault` hit this step."""
        match fault:
            case "kill":
                self.processes[step.pid].kill()
            case "power-cut":
                self.cut_power()
            case "disk-full":
                self.fill_disk(FULL_SECONDS)
            case "io-error":
                raise os_error(errno.EIO, step.path)

    def _count_down(self, step: Step) -> None:
        if step.pid in self._runtime_pids or self.processes[step.pid] is self.process:
            self.steps += 1
            for countdown in self._countdowns:
                if countdown.step < self.steps:
                    self._countdowns.remove(countdown)
                    countdown.action(step)
                    break


def simulate(
    test: Callable[[Simulation], Awaitable[T]],
    *,
    seed: int = 0,
    trio_clock: trio.abc.Clock | None = None,
) -> T:
    """Run a test on a new machine, in mock time, and return its result. Call it from outside trio.

    While it runs, threads' work is done in line.

    Args:
        test: An async function of the `Simulation`.
        seed: Fixes the order of trio's tasks, `random`, ids, and what a power cut loses.
        trio_clock: In place of a `MockClock` that jumps whenever every task waits.

    Raises:
        AssertionError: A tool or a hook used asyncio, which cannot run here.
    """

    async def main() -> T:
        return await test(Simulation(seed))

    random_state = random.getstate()
    random.seed(seed)
    try:
        with (
            # The switch that pytest-trio uses. Trio has no public one.
            patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
            patch("trio._core._run._r", random.Random(seed)),
            patch("trio.to_thread.run_sync", _in_line),
            refusing_asyncio(),
        ):
            return trio.run(main, clock=trio_clock or trio.testing.MockClock(autojump_threshold=0))
    except BaseException as error:
        error.add_note(f"The simulation's seed was {seed}.")
        raise
    finally:
        random.setstate(random_state)


@contextmanager
def running(process: Process) -> Iterator[None]:
    """The block is the life of `process`. Once that is dead, only a failed assertion is raised."""
    try:
        with process.scope:
            yield
    except BaseException as error:
        errors, others = BaseExceptionGroup("", [error]).split(Exception)
        if process.alive or not errors:
            raise
        failure: Exception | None = errors.subgroup(AssertionError)
        while isinstance(failure, ExceptionGroup):
            failure = failure.exceptions[0]
        if failure:
            raise failure from None
        if others:  # Such as the cancellation of a scope further out.
            raise others from None


async def _in_line(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Mock time would race past a thread, and fire its time-out."""
    await trio.lowlevel.checkpoint()
    return function(*arguments)
