"""Wall time and fresh ids, behind a seam so that a test can fix both. Waiting is trio's job."""

import random
import time
from datetime import tzinfo

_UUID4_CLEAR = ~(0xF000 << 64 | 0xC000 << 48)
_UUID4_SET = 0x4000 << 64 | 0x8000 << 48


class Clock:
    """The host's clock. `zone` is that of daily resets and dated notes; `None` is the host's."""

    def __init__(self, zone: tzinfo | None = None, seed: int | None = None) -> None:
        self.zone = zone
        self._random = random.Random(seed)

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def new_id(self) -> str:
        """A version 4 UUID: unique, but no secret."""
        digits = f"{self._random.getrandbits(128) & _UUID4_CLEAR | _UUID4_SET:032x}"
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def zone_named(name: str | None, default: tzinfo | None) -> tzinfo | None:
    """The time zone of an IANA name that the config has checked, or `default` for no name."""
    if not name:
        return default
    from zoneinfo import ZoneInfo  # Slow to import, and most configs name no zone.

    return ZoneInfo(name)
