"""How soon calls start, while none of them ends."""

import pytest
import trio

from turnkeeper.models.ramp import Ramp


async def delay_of_a_call(ramp):
    asked = trio.current_time()
    while not ramp.has_room:
        await ramp.wait_for_room()
    ramp.start_call()
    return trio.current_time() - asked


async def test_calls_that_come_one_by_one_never_wait(autojump_clock):
    ramp = Ramp()
    for _ in range(200):
        assert await delay_of_a_call(ramp) == 0
        await trio.sleep(0.002)


async def test_a_sudden_crowd_starts_in_bursts_however_long_it_was_quiet(autojump_clock):
    ramp = Ramp()
    await trio.sleep(60)
    delays = [await delay_of_a_call(ramp) for _ in range(100)]
    waited = {number: delay for number, delay in enumerate(delays) if delay}
    assert waited == pytest.approx({32: 0.025, 64: 0.025, 96: 0.025})
