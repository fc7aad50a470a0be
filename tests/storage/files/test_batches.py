import threading
from contextvars import ContextVar
from functools import partial

import pytest
import trio
import trio.testing

from turnkeeper import disk as disk_module
from turnkeeper.disk import Disk
from turnkeeper.storage.batches import SYNC_THREADS, Batcher, Lanes, serving


@pytest.mark.parametrize(
    ("durations", "hops"),
    [([0.0002], 1), ([0.0002, 0.01, 0.01], 1), ([0.0021], 5), ([0.05], SYNC_THREADS)],
    ids=["fast", "fast, but most waited for the interpreter", "slow", "very slow"],
)
async def test_syncs_get_as_many_threads_as_the_disk_needs(monkeypatch, durations, hops):
    class Counting(Disk):
        now, hops = 0, 0

        def _sync(self, seconds):
            self.now += seconds

        async def _off_loop(self, job):
            self.hops += 1
            return job()

    lanes = Lanes(disk := Counting())
    monkeypatch.setattr(disk_module, "perf_counter", lambda: disk.now)
    for seconds in durations * 32:
        disk.sync(seconds, "a file")
    async with trio.open_nursery() as nursery:
        for _ in range(40):
            nursery.start_soon(lanes.syncing, lambda: None)
        await trio.testing.wait_all_tasks_blocked()
        async with serving(*lanes.batchers):
            pass
    assert disk.hops == hops


async def test_a_lone_job_is_handled_in_its_own_task_and_later_ones_follow_in_order():
    batches, go = [], trio.Event()

    async def handle(jobs):
        batches.append((trio.lowlevel.current_task().name, jobs))
        with trio.CancelScope(shield=True):
            await go.wait()
        return jobs

    batcher = Batcher(handle, ignores_cancellation=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(batcher.serve, name="batcher")
        for job in "abc":
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(batcher.submit, job, name=job)
        await trio.testing.wait_all_tasks_blocked()
        batcher.close()
        await trio.testing.wait_all_tasks_blocked()
        assert batches == [("a", ["a"])]
        go.set()
    assert batches == [("a", ["a"]), ("batcher", ["b", "c"])]


async def test_a_disk_job_runs_to_its_end_in_a_thread_whatever_is_cancelled():
    disk, subject = Disk(), ContextVar("subject")
    subject.set("a session")
    with trio.CancelScope() as scope:
        scope.cancel()
        thread, seen = await disk.run(lambda: (threading.get_ident(), subject.get()))
    assert (thread != threading.get_ident(), seen) == (True, "a session")
    async with trio.open_nursery() as nursery:  # More jobs than there may be threads.
        done = []
        for number in range(100):
            nursery.start_soon(disk.run, partial(done.append, number))
        nursery.cancel_scope.cancel()
    assert sorted(done) == list(range(100))
