import pytest
import trio
import trio.testing

from turnkeeper import disk as disk_module
from turnkeeper.disk import Disk
from turnkeeper.storage.batches import SYNC_THREADS, Lanes, serving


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
