"""How fast the number of calls in flight to one model may grow."""

import math

import trio

_BURST, _BURST_SECONDS = 32, 0.025
_CAREFUL_BURST, _CAREFUL_SECONDS = 4, 0.4
CAREFUL_FOR_SECONDS = 60


class Ramp:
    """A call takes one unit of an allowance, and gives it back when it ends.

    The allowance grows while callers wait: by one with each answer, which doubles the calls in
    flight with each round trip, and by a burst at fixed intervals, so that slow calls hold nobody
    back. A steady load therefore never waits. A sudden crowd reaches a healthy model at over a
    thousand calls a second, which is slow enough to notice that the model is down after the first
    few dozen. After trouble the bursts are small and rare, so that a backlog does not knock the
    model over again.
    """

    def __init__(self) -> None:
        self._allowance = _BURST
        self._careful_until = -math.inf
        self._full_at = -math.inf
        """When a call last found a whole burst."""
        self._grown = trio.lowlevel.ParkingLot()

    @property
    def has_room(self) -> bool:
        return self._allowance > 0

    @property
    def is_careful(self) -> bool:
        return trio.current_time() < self._careful_until

    async def wait_for_room(self) -> None:
        """Return once the allowance has grown. Only one task at a time may wait."""
        careful, now = self.is_careful, trio.current_time()
        with trio.move_on_at(now + _CAREFUL_SECONDS if careful else self._full_at + _BURST_SECONDS):
            await self._grown.park()
        self._allowance = self._allowance or (_CAREFUL_BURST if careful else _BURST)

    def start_call(self) -> None:
        if self._allowance >= _BURST:
            self._full_at = trio.current_time()
        self._allowance -= 1

    def end_call(self, *, answered: bool) -> None:
        self._allowance += 2 if answered and self._allowance < _BURST else 1
        self._grown.unpark()

    def slow_down(self) -> None:
        """Start again from a few calls."""
        self._allowance = min(self._allowance, _CAREFUL_BURST)
        self._careful_until = trio.current_time() + CAREFUL_FOR_SECONDS
