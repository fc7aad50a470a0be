"""The time by which stored things expire. A wall clock that is briefly wrong deletes nothing.

- The wall clock is compared with trio's monotonic clock. When the two disagree, the wall clock has
  jumped, and the jump is believed only once it has lasted `HOLD_SECONDS`.
- The time since the store was last used counts as a jump too, since a machine can start with a
  wrong clock.
- Until a jump is believed, both times are possible. Deleting goes by the earlier one, and a new
  record's age is counted from the later one. So doubt only ever keeps things longer.

Use it only on the trio loop.
"""

from typing import NamedTuple

import trio
from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.sessions.rows import Row

HOLD_SECONDS = 3600
TOLERANCE_MS = 60_000
"""A smaller jump is believed at once."""
SLEEP_MS = 3 * 86_400_000
"""A jump forward of up to this much is most likely a machine that was suspended."""


class Times(NamedTuple):
    """One reading of the steady clock. The first two are the wall time unless that has jumped."""

    now_ms: int
    """By this a look-up passes over what has expired. A look-up deletes nothing, so this trusts
    the clock at the start, and after a suspension."""
    earliest_ms: int
    """The earliest that it may really be. Anything that is deleted for its age goes by this."""
    floor_ms: int
    """The least time from which to count a new record's age: 0 unless the clock went back."""


class _Estimate:
    """What the wall clock should read, as its lead over the monotonic clock."""

    def __init__(self, wall_ms: int) -> None:
        self._lead_ms = wall_ms - _monotonic_ms()
        self._jump: tuple[int, int] | None = None
        """The lead that is not believed yet, and the monotonic time when it was first seen."""

    def given(self, wall_ms: int, monotonic_ms: int) -> int:
        """Take in a reading of both clocks. Returns `wall_ms` unless that is in doubt."""
        lead_ms = wall_ms - monotonic_ms
        if abs(lead_ms - self._lead_ms) > TOLERANCE_MS:
            if not self._jump or abs(lead_ms - self._jump[0]) > TOLERANCE_MS:
                self._jump = (lead_ms, monotonic_ms)
            if monotonic_ms - self._jump[1] < HOLD_SECONDS * 1000:
                return monotonic_ms + self._lead_ms
        self._lead_ms, self._jump = lead_ms, None
        return wall_ms


class SteadyClock:
    """`Storage.steady_clock`. It reads both clocks at each call, and every commit makes one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since_start = self._since_last_use = _Estimate(clock.now_ms())

    def continue_from(self, last_used_ms: int) -> None:
        """Doubt the time that seems to have passed since the store was last used."""
        self._since_last_use = _Estimate(last_used_ms)

    def times(self) -> Times:
        """Read both clocks."""
        wall_ms, monotonic_ms = self._clock.now_ms(), _monotonic_ms()
        since_start_ms = self._since_start.given(wall_ms, monotonic_ms)
        since_last_use_ms = self._since_last_use.given(wall_ms, monotonic_ms)
        latest_ms = max(since_start_ms, since_last_use_ms)
        return Times(
            since_start_ms if wall_ms - since_start_ms > SLEEP_MS else wall_ms,
            min(wall_ms, since_start_ms, since_last_use_ms),
            latest_ms if latest_ms - wall_ms > HOLD_SECONDS * 1000 else 0,
        )

    def now_ms(self) -> int:
        """See `Times`."""
        return self.times().now_ms

    def earliest_ms(self) -> int:
        """See `Times`."""
        return self.times().earliest_ms

    def floor_ms(self) -> int:
        """See `Times`."""
        return self.times().floor_ms

    def stamp_ms(self) -> int:
        """The time from which to count the age of something that is stored now."""
        return max(self._clock.now_ms(), self.floor_ms())

    def stamped(self, row: Row, before: Row | None) -> Row:
        """`row`, with any new `updated_at` raised to the floor: maintenance goes by that field."""
        floor_ms, updated_at = self.floor_ms(), row.updated_at
        if updated_at is None or updated_at >= floor_ms:
            return row
        is_new = not before or before.updated_at != updated_at
        return replace(row, updated_at=floor_ms) if is_new else row


def _monotonic_ms() -> int:
    return round(trio.current_time() * 1000)
