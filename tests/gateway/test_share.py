"""How one end user's reads and uploads are paced, and that reads leave room for commits."""

import threading

import trio
import trio.testing

from tests.world import World, say
from turnkeeper.access.share import Share
from turnkeeper.config.schema import EndUserQuota
from turnkeeper.disk import Disk

MB = 1024 * 1024


async def test_reads_take_a_fifth_of_the_time(autojump_clock):
    share = Share(EndUserQuota())

    async def read():
        async with share.reading():
            await trio.sleep(0.1)

    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(read)
    assert 48 < trio.current_time() < 50


async def test_reads_wait_for_a_client_that_takes_no_answers(autojump_clock):
    share, unsent = Share(EndUserQuota()), [2 * MB]
    with share.connection(lambda: unsent[0]):
        with trio.move_on_after(30):
            async with share.reading():
                raise AssertionError("It was served.")
        unsent[0] = 0
        with trio.fail_after(1):
            async with share.reading():
                pass


async def test_one_large_message_arrives_at_a_time_and_small_ones_pass(autojump_clock):
    share = Share(EndUserQuota())
    with share.connection() as second:
        with share.connection() as first:
            await first.pace_bytes(MB)
            with trio.fail_after(1):
                await second.pace_bytes(1000)
            with trio.move_on_after(30) as waiting:
                await second.pace_bytes(MB)
            assert waiting.cancelled_caught
        with trio.fail_after(1):
            await second.pace_bytes(1000)


async def test_a_turn_is_committed_while_any_number_of_reads_are_stuck(tmp_path, monkeypatch):
    free, world = threading.Event(), World(tmp_path)
    monkeypatch.setattr("turnkeeper.storage.readers.read_newest", lambda *_: free.wait(60))
    async with world.open(disk=Disk()) as runtime, trio.open_nursery() as nursery:
        await say(runtime.session("eve"), "Hi")
        for _ in range(100):
            nursery.start_soon(runtime.session("eve").history)
        try:
            await trio.testing.wait_all_tasks_blocked()
            assert await say(runtime.session("ada"), "Hi")
            assert len(nursery.child_tasks) == 100
        finally:
            free.set()
