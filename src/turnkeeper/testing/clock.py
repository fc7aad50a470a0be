"""A wall clock that follows trio's."""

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
