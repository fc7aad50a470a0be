"""Quantities that settings spell with a unit."""


class Duration(float):
    """Seconds. Written `"90s"`, `"30m"`, `"24h"` or `"30d"`."""


class Retention(Duration):
    """How long something is kept: a duration, a number of days, or `false` for ever (infinity)."""


class ByteSize(int):
    """Bytes. Written as a number, or as `"512kb"`, `"20mb"` or `"1gb"`."""
