"""Small additions to trio: tasks that end with a block, cheap waits, and a one-shot answer."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")

_IDLE_TICK_SECONDS = 0.00006


@asynccontextmanager
async def open_services() -> AsyncIterator[trio.Nursery]:
    """A nursery that cancels its tasks when the block ends, and raises a lone error bare."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error  # Outside the handler, so that the error keeps its own context.


@contextmanager
def time_stopped(limit: trio.CancelScope) -> Iterator[None]:
    """Move the deadline of `limit` back by the time that the block takes."""
    seconds_left, limit.deadline = limit.deadline - trio.current_time(), math.inf
    try:
        yield
    finally:
        limit.deadline = trio.current_time() + seconds_left


async def while_loop_is_busy(seconds: float) -> None:
    """Let other tasks run until they are done for now, or for at most this long.

    Work that has a fixed cost, such as a thread hop, then serves more of them at once.
    """
    now = trio.current_time()
    deadline = now + seconds
    while now < deadline:
        await trio.lowlevel.cancel_shielded_checkpoint()
        before, now = now, trio.current_time()
        if now - before < _IDLE_TICK_SECONDS:
            return


async def wait_until_rescheduled() -> Any:
    """Sleep, even if cancelled, until `trio.lowlevel.reschedule`. Returns what that was given."""
    return await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)


class Sleeper:
    """Where one task waits to be woken. It is a `ParkingLot` for one, and much cheaper."""

    __slots__ = ("task",)

    def __init__(self) -> None:
        self.task: trio.lowlevel.Task | None = None
        """The task that is asleep here, if any."""

    @trio.lowlevel.enable_ki_protection
    async def sleep(self) -> None:
        """Return at the next `wake`. This may be cancelled."""
        self.task = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._abort)

    @trio.lowlevel.enable_ki_protection
    def wake(self) -> None:
        """Wake the task, if one is asleep."""
        if task := self.task:
            self.task = None
            trio.lowlevel.reschedule(task)

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED


class Answer(Generic[T]):
    """A value or an error that one task gives and others wait for. The first one given stands."""

    __slots__ = ("_error", "_given", "_value")
    _value: T

    def __init__(self) -> None:
        self._given = trio.Event()
        self._error: Exception | None = None

    @property
    def given(self) -> bool:
        return self._given.is_set()

    def give(self, value: T) -> None:
        if not self._given.is_set():
            self._value = value
            self._given.set()

    def fail(self, error: Exception) -> None:
        if not self._given.is_set():
            self._error = error
            self._given.set()

    async def wait(self) -> T:
        await self._given.wait()
        return self.result()

    def result(self) -> T:
        """Return the value or raise the error, which must have been given."""
        if self._error is not None:
            raise self._error
        return self._value
