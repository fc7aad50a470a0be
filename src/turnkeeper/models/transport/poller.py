"""Reads every flowing reply's socket on one short tick, so that no task wakes for each token.

Invariants:

- While any task waits here, exactly one of them is the leader. It sleeps from tick to tick and
  reads for all. So the poller has no task of its own, and costs nothing while no reply flows.
- A waiter leaves at the tick that finds its reply ended, or else at the first one after its time.
- The times of long waits are rounded up to the end of a round of ticks. Many readers then wake
  together, and their pieces share sends and crossings to other threads.
- A leader that leaves, for whatever reason, hands over to the newest waiter.
"""

import math
from collections.abc import Callable

import trio

TICK_SECONDS = 0.014
"""How late the end of a reply may be noticed."""
ROUND_SECONDS = 4 * TICK_SECONDS
_TICK_SECONDS_PER_WAITER = 0.00005
"""Past some 300 replies the tick grows, so that reading never takes over a tenth of the core."""


class _Waiter:
    __slots__ = ("receive", "until", "woken")

    def __init__(self, receive: Callable[[], bool], until: float) -> None:
        self.receive, self.until = receive, until
        self.woken = trio.Event()
        """Is set when the waiter may leave, or must lead."""


class Poller:
    """One serves all the connections of a runtime."""

    def __init__(self) -> None:
        self._waiters: dict[_Waiter, None] = {}
        self._leader: _Waiter | None = None

    async def poll(self, receive: Callable[[], bool], seconds: float) -> None:
        """Have `receive` called on each tick, until it returns `True` or `seconds` have passed.

        It is called from any task, so it must neither wait nor raise.
        """
        until = trio.current_time() + seconds
        is_long = seconds >= ROUND_SECONDS / 2
        waiter = _Waiter(receive, _rounded_up(until, ROUND_SECONDS) if is_long else until)
        self._waiters[waiter] = None
        try:
            if self._leader:
                await waiter.woken.wait()
            else:
                self._leader = waiter
            while waiter in self._waiters:
                tick = max(TICK_SECONDS, len(self._waiters) * _TICK_SECONDS_PER_WAITER)
                next_tick = _rounded_up(trio.current_time() + tick / 10, tick)
                await trio.sleep_until(min(next_tick, waiter.until))
                self._tick()
        finally:
            self._waiters.pop(waiter, None)
            if self._leader is waiter:
                self._leader = next(reversed(self._waiters), None)
                if self._leader:
                    self._leader.woken.set()

    def _tick(self) -> None:
        now = trio.current_time()
        for waiter in [each for each in self._waiters if each.receive() or each.until <= now]:
            del self._waiters[waiter]
            waiter.woken.set()


def _rounded_up(time: float, step: float) -> float:
    return math.ceil(time / step) * step
