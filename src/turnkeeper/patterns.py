"""Regular expressions that are compiled at their first use, and not when a module is imported."""

import re
from typing import Any, AnyStr, cast


def lazy_pattern(source: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """As `re.compile`, which takes milliseconds for a long pattern or a wide range of characters.

    Call the result's own methods. The functions of `re` do not accept it.
    """
    return cast(re.Pattern[AnyStr], _LazyPattern(source, flags))


class _LazyPattern:
    def __init__(self, source: Any, flags: int) -> None:
        self._arguments = source, flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, member := getattr(re.compile(*self._arguments), name))
        return member
