"""Which tools the config's `allow` and `deny` lists admit."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from turnkeeper.config.schema import ToolPolicy


def permits(policies: Iterable[ToolPolicy], name: str) -> bool:
    """Whether every one of `policies` admits the tool `name`."""

    for policy in policies:
        if policy.deny and _matches(name, policy.deny):
            return False
        if policy.allow and not _matches(name, policy.allow):
            return False
    return True


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
