"""Wall time, behind a seam so that tests can set it. Waiting is trio's job."""

import time
from datetime import tzinfo


class Clock:
    """The host's clock."""

    zone: tzinfo | None = None
    """The zone of daily resets and dated notes; `None` is the host's."""

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000
