"""Simulated time: a wall clock that follows trio's, and a clock for trio itself."""

import math
from datetime import UTC, datetime, tzinfo

import trio

from turnkeeper.clock import Clock


class FakeClock(Clock):
    """Starts at a fixed time, moves with trio's clock, and can be set. Its ids are seeded."""

    def __init__(
        self,
        start: str = "2027-01-02T12:00:00Z",
        zone: tzinfo | None = UTC,
        seed: int | None = None,
    ) -> None:
        super().__init__(zone, seed)
        self._trio_clock = trio.lowlevel.current_clock()  # It is read from other threads too.
        self.set(start)

    def now_ms(self) -> int:
        return round((self._offset_seconds + self._trio_clock.current_time()) * 1000)

    def set(self, moment: str) -> None:
        """Jump to an ISO time, as a clock that is corrected does. No timer fires."""
        seconds = datetime.fromisoformat(moment).timestamp()
        self._offset_seconds = seconds - self._trio_clock.current_time()

    def jump(self, seconds: float) -> None:
        self._offset_seconds += seconds


class JumpingClock(trio.abc.Clock):
    """Mock time for trio that is cheaper than `MockClock`, and has no `wait_all_tasks_blocked`.

    Trio asks how long to sleep only when no task can run. This clock then goes to the deadline.
    """

    def __init__(self) -> None:
        self._now = 0.0

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if deadline == math.inf:
            return deadline
        self._now = max(self._now, deadline)
        return 0
