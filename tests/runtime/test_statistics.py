import trio
import trio.testing

from turnkeeper.runtime.services.statistics import Durations, Statistics


def test_a_duration_on_a_bound_is_counted_under_it():
    durations = Durations((1, 2))
    for seconds in (-5, 1, 1.5, 3):
        durations.add(seconds)
    assert (durations.counts, durations.total_seconds) == ([2, 1, 1], 5.5)


async def test_loop_lag_is_how_late_a_timer_ran(mock_clock, nursery):
    counted = Statistics()
    nursery.start_soon(counted.watch_loop)
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.jump(1.25)
    await trio.testing.wait_all_tasks_blocked()
    assert (sum(counted.loop_lag.counts), counted.loop_lag.last_seconds) == (1, 1)
