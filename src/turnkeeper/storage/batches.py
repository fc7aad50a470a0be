"""Group commit: the jobs that arrive while one batch is at the disk share the next batch.

- Jobs are handled in order of submission, one batch at a time.
- A submitted job is always carried out, and its caller always waits for the result, even when
  cancelled. So no caller is left unsure whether its write happened.
- A handler returns an exception as the result of the job that caused it. An exception that the
  handler raises goes to every job of the batch.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar, cast

import trio

from turnkeeper.disk import Disk
from turnkeeper.errors import UnavailableError
from turnkeeper.tasks import Sleeper, open_services, wait_until_rescheduled, while_loop_is_busy

J = TypeVar("J")
T = TypeVar("T")

SYNC_THREADS = 16
_GATHER_SECONDS = 0.008
_SECONDS_A_THREAD = 0.0004
_WAKES_AT_ONCE = 16
"""Trio reads no socket until every woken task has had its step, so a large batch wakes in parts."""


class Batcher(Generic[J]):
    """Passes jobs to `handle` in batches. `handle` returns one result for each job.

    Each waiting task has one job here, so the number of tasks bounds the queue.

    `ignores_cancellation` says that `handle` runs to its end in any task. While jobs come one at a
    time, each is then handled in its caller's own task, which saves two task switches.
    """

    def __init__(
        self,
        handle: Callable[[list[J]], Awaitable[Sequence[object]]],
        *,
        ignores_cancellation: bool = False,
    ) -> None:
        self._handle, self._ignores_cancellation = handle, ignores_cancellation
        self._jobs: list[J] = []
        self._tasks: list[trio.lowlevel.Task] = []
        self._idle = Sleeper()
        """Where `serve` waits while it has nothing to do."""
        self._caller_has_a_batch = self._closed = self._was_shared = False

    async def submit(self, job: J) -> Any:
        """Wait for the job's result. Cancellation waits too: the job is done either way."""
        if self._closed:
            raise UnavailableError("The runtime has stopped.")
        is_quiet = not (self._was_shared or self._caller_has_a_batch) and self._idle.task
        if is_quiet and self._ignores_cancellation:
            self._caller_has_a_batch = True
            try:
                results = [*await self._handle([job])]
            finally:
                self._caller_has_a_batch = False
                if self._jobs or self._closed:
                    self._was_shared = True
                    self._idle.wake()
        else:
            self._jobs.append(job)
            self._tasks.append(task := trio.lowlevel.current_task())
            if not self._caller_has_a_batch:
                self._idle.wake()
            results = task.custom_sleep_data = []
            await wait_until_rescheduled()
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]

    async def serve(self) -> None:
        """Run until `close`, even when cancelled: tasks that are cleaning up need to write."""
        with trio.CancelScope(shield=True):
            while self._jobs or self._caller_has_a_batch or not self._closed:
                if self._caller_has_a_batch or not self._jobs:
                    await self._idle.sleep()
                    continue
                if len(self._jobs) > 1 or self._was_shared:
                    await while_loop_is_busy(_GATHER_SECONDS)
                self._was_shared = len(self._jobs) > 1
                jobs, tasks, self._jobs, self._tasks = self._jobs, self._tasks, [], []
                try:
                    results = await self._handle(jobs)
                except Exception as error:
                    results = [error] * len(jobs)
                for count, (task, result) in enumerate(zip(tasks, results, strict=True), 1):
                    task.custom_sleep_data.append(result)
                    trio.lowlevel.reschedule(task)
                    if count % _WAKES_AT_ONCE == 0:
                        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        self._closed = True
        self._idle.wake()


class Lanes:
    """Two queues of disk jobs, so that a quick job never waits behind a sync."""

    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        self._quick = Batcher(self._in_one_thread, ignores_cancellation=True)
        self._syncing = Batcher(self._side_by_side, ignores_cancellation=True)
        self.batchers: list[Batcher[Any]] = [self._quick, self._syncing]

    async def quick(self, job: Callable[[], T]) -> T:
        """For a few system calls and no sync."""
        return cast(T, await self._quick.submit(job))

    async def syncing(self, job: Callable[[], T]) -> T:
        return cast(T, await self._syncing.submit(job))

    async def _in_one_thread(self, jobs: list[Callable[[], object]]) -> list[object]:
        return await self.disk.run(lambda: [self.disk.result_of(job) for job in jobs])

    async def _side_by_side(self, jobs: list[Callable[[], object]]) -> list[object]:
        """Threads cost more than a fast disk's sync, and far less than a slow one's."""
        threads = min(len(jobs), SYNC_THREADS, int(self.disk.sync_seconds / _SECONDS_A_THREAD))
        if threads < 2:
            return await self._in_one_thread(jobs)
        results: list[object] = [None] * len(jobs)

        async def run_share(first: int) -> None:
            results[first::threads] = await self._in_one_thread(jobs[first::threads])

        async with trio.open_nursery() as nursery:
            for first in range(threads):
                nursery.start_soon(run_share, first)
        return results


async def in_halves(
    handle: Callable[[list[J]], Awaitable[Sequence[object]]], jobs: list[J]
) -> list[object]:
    """The results of `handle`, which must change nothing when it raises.

    If it does raise, it is given each half in turn, until only the faulty jobs have the error. An
    `UnavailableError` is no job's fault, so every job gets it at once.
    """
    try:
        return [*await handle(jobs)]
    except Exception as error:
        if len(jobs) == 1 or isinstance(error, UnavailableError):
            return [error] * len(jobs)
    half = len(jobs) // 2
    return [*await in_halves(handle, jobs[:half]), *await in_halves(handle, jobs[half:])]


@asynccontextmanager
async def serving(*batchers: Batcher[Any]) -> AsyncIterator[None]:
    async with open_services() as nursery:
        for batcher in batchers:
            nursery.start_soon(batcher.serve)
        try:
            yield
        finally:
            for batcher in batchers:
                batcher.close()
