import errno
from contextlib import closing

import pytest
import trio

from turnkeeper.errors import DiskFullError, StorageError
from turnkeeper.testing import SimulatedDisk, simulate


def seen(test, seeds=40):
    """Each thing that `test` returns, on a new disk with an empty folder, over many seeds."""

    async def main(simulation):
        disk = SimulatedDisk(simulation)
        simulation.process = disk.process
        disk.make_folder("/d")
        return test(simulation, disk)

    return {simulate(main, seed=seed) for seed in range(seeds)}


def durable_file(disk, data):
    disk.write_new("/d/a", [data])
    disk.sync_folder("/d")
    return disk.open("/d/a", "append")


def test_a_power_cut_keeps_what_was_synced_and_loses_tears_or_keeps_the_rest():
    def test(simulation, disk):
        disk.write(durable_file(disk, b"old"), b"new")
        simulation.cut_power()
        return simulation.files.read("/d/a")

    found = seen(test, 100)
    assert {b"old", b"oldn", b"oldnew"} <= found
    assert any(b"\0" in data for data in found)
    assert all(b"oldnew".startswith(data.rstrip(b"\0")) and data[:3] == b"old" for data in found)


def test_a_kill_keeps_the_page_cache_until_the_power_goes():
    def test(simulation, disk):
        disk.write(durable_file(disk, b"old"), b"new")
        simulation.kill()
        assert SimulatedDisk(simulation).read("/d/a")[0] == b"oldnew"
        simulation.cut_power()
        return simulation.files.read("/d/a")

    assert b"old" in seen(test)


@pytest.mark.parametrize("syncs_folder", [False, True])
def test_a_new_name_and_a_rename_are_durable_only_once_their_folder_is_synced(syncs_folder):
    def test(simulation, disk):
        durable_file(disk, b"old")
        disk.write_new("/d/b", [b"new"])
        disk.rename("/d/b", "/d/a")
        if syncs_folder:
            disk.sync_folder("/d")
        simulation.cut_power()
        return simulation.files.read("/d/a"), simulation.files.read("/d/b")

    unsynced = {(b"old", None), (b"old", b"new"), (b"new", None)}
    assert seen(test) == ({(b"new", None)} if syncs_folder else unsynced)


def test_a_dead_process_changes_nothing():
    def test(simulation, disk):
        fd, database = durable_file(disk, b"old"), disk.connect("/d/db")
        database.execute("CREATE TABLE t (n)")
        database.execute("INSERT INTO t VALUES (1)")
        simulation.kill()
        before = simulation.files.under("/d")
        for job in (
            lambda: disk.write(fd, b"x"),
            lambda: disk.truncate(fd, 0),
            lambda: disk.remove("/d/a"),
            lambda: disk.rename("/d/a", "/d/b"),
            lambda: disk.write_new("/d/b", [b"x"]),
            lambda: disk.make_folder("/d/e"),
            database.commit,
        ):
            with pytest.raises(StorageError):
                disk.attempt(job)
        database.close()
        return simulation.files.under("/d") == before

    assert seen(test, 10) == {True}


def test_a_full_disk_takes_at_most_part_of_a_write():
    def test(simulation, disk):
        fd = durable_file(disk, b"")
        simulation.inject("disk-full")
        with pytest.raises(OSError, match="No space") as raised:
            disk.write(fd, b"abc")
        assert raised.value.errno == errno.ENOSPC
        return simulation.files.read("/d/a")

    assert seen(test) == {b"", b"a", b"ab"}


def test_a_failed_sync_may_drop_the_data_and_fails_the_disk():
    def test(simulation, disk):
        disk.write(fd := durable_file(disk, b"old"), b"new")
        simulation.inject("io-error")
        with pytest.raises(StorageError, match="Could not sync"):
            disk.sync(fd, "/d/a")
        assert disk.failure
        return simulation.files.read("/d/a")

    assert {b"old", b"oldnew"} <= seen(test)


def test_a_flock_excludes_others_and_ends_with_its_process():
    def test(simulation, disk):
        other = SimulatedDisk(simulation)
        ours, theirs = durable_file(disk, b""), other.open("/d/a", "read")
        assert disk.try_lock(ours, shared=True)
        assert other.try_lock(theirs, shared=True)
        assert not disk.try_lock(ours)
        other.unlock(theirs)
        assert disk.try_lock(ours)
        assert not other.try_lock(theirs, shared=True)
        assert other.process_start(disk.pid)
        simulation.kill()
        return other.try_lock(theirs), other.process_start(disk.pid)

    assert seen(test, 1) == {(True, None)}


@pytest.mark.parametrize(
    ("fault", "after_steps", "error", "rows"),
    [
        ("power-cut", 0, StorageError, 0),
        ("power-cut", 1, StorageError, 2),
        ("disk-full", 0, DiskFullError, 0),
        ("io-error", 0, StorageError, 0),
    ],
)
def test_a_commit_is_all_or_nothing(fault, after_steps, error, rows):
    def test(simulation, disk):
        def insert():
            with database:
                database.execute("INSERT INTO t VALUES (1)")
                database.execute("INSERT INTO t VALUES (2)")

        with closing(disk.connect("/d/db")) as database:
            database.executescript("CREATE TABLE t (n)")
            simulation.inject(fault, after_steps=after_steps)
            with pytest.raises(error):
                disk.attempt(insert)
            if disk.process.alive:
                assert database.execute("SELECT * FROM t").fetchall() == []
        with closing(SimulatedDisk(simulation).connect("/d/db")) as database:
            return len(database.execute("SELECT * FROM t").fetchall())

    assert seen(test, 5) == {rows}


def test_a_frozen_process_does_its_job_once_thawed():
    async def test(simulation):
        disk = SimulatedDisk(simulation)
        disk.process.freeze(30)
        return await disk.run(trio.current_time)

    assert simulate(test) == 30
