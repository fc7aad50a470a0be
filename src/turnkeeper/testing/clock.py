"""Simulated time: a wall clock that follows trio's, and a clock for trio itself."""

import math
from datetime import UTC, datetime, tzinfo

import trio

from turnkeeper.clock import Clock

_MOST_READINGS = 100_000  # At one instant. A busy trial takes a few thousand.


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
        """Return the time, in milliseconds since the epoch."""
        return round((self._offset_seconds + self._trio_clock.current_time()) * 1000)

    def set(self, moment: str) -> None:
        """Jump to `moment`, an ISO time, as a clock that is corrected does. No timer fires."""
        seconds = datetime.fromisoformat(moment).timestamp()
        self._offset_seconds = seconds - self._trio_clock.current_time()

    def jump(self, seconds: float) -> None:
        """Move the wall clock by `seconds`, forward or back. No timer fires."""
        self._offset_seconds += seconds


class JumpingClock(trio.abc.Clock):
    """Mock time for trio that is cheaper than `MockClock`, and has no `wait_all_tasks_blocked`.

    Trio asks how long to sleep only when no task can run. This clock then goes to the deadline.
    A task that never waits would hold time still for ever, so time then passes by itself, and
    `spun_at` says since when.
    """

    def __init__(self) -> None:
        self._now, self._readings = 0.0, 0
        self.spun_at: float | None = None

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        self._readings += 1
        if self._readings > _MOST_READINGS:
            self.spun_at = self._now if self.spun_at is None else self.spun_at
            self._now += 0.1
            if (
                self._readings == 2 * _MOST_READINGS
            ):  # Only an error stops a loop with no checkpoint.
                raise RuntimeError(f"A task has been spinning since {self.spun_at} s.")
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if deadline == math.inf:
            return deadline
        self._now, self._readings = max(self._now, deadline), 0
        return 0
