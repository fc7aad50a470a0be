"""Quantities that settings spell with a unit. Each `parse` raises `ValueError`, saying why."""

import math
import re
from collections.abc import Mapping
from typing import ClassVar, Self

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_BYTES = {"b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b")
}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_LARGEST = 2**53


class Duration(float):
    """Seconds. Written `"90s"`, `"30m"`, `"24h"`, `"30d"` or `"1h30m"`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        seconds = _amount(value, _SECONDS, "m") if isinstance(value, str) else None
        if seconds is None:
            raise ValueError('expected a duration, such as "90s", "30m", "24h" or "1h30m"')
        return cls(seconds)


class Retention(Duration):
    """How long something is kept: a duration, a number of days, or `false` for ever (infinity)."""

    _bare_unit: ClassVar[str] = "d"

    @classmethod
    def parse(cls, value: object) -> Self:
        seconds = math.inf if value is False else _amount(value, _SECONDS, cls._bare_unit)
        if not seconds:
            raise ValueError('expected a duration above zero, such as "30d", or false for ever')
        return cls(seconds)


class RunRetention(Retention):
    """Cron's retention. Its bare unit is the hour, so a number could be meant either way."""

    _bare_unit = "h"

    @classmethod
    def parse(cls, value: object) -> Self:
        return super().parse(value if value is False or isinstance(value, str) else None)


class ByteSize(int):
    """Bytes. Written as a number, or as `"512kb"`, `"20mb"` or `"1gb"`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        size = _amount(value, _BYTES, "b")
        if size is None:
            raise ValueError('expected a number of bytes, or a size such as "512kb" or "20mb"')
        return cls(math.ceil(size))


def _amount(value: object, units: Mapping[str, float], bare_unit: str) -> float | None:
    if isinstance(value, str):
        text = value.strip().lower()
        amount = _sum_terms(text + bare_unit if re.fullmatch(_NUMBER, text) else text, units)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value * units[bare_unit]
    else:
        return None
    return amount if amount is not None and 0 <= amount <= _LARGEST else None


def _sum_terms(text: str, units: Mapping[str, float]) -> float | None:
    total, position = 0.0, 0
    while term := _TERM.match(text, position):
        if term[2] not in units:
            return None
        total += float(term[1]) * units[term[2]]
        position = term.end()
    return total if text and position == len(text) else None
