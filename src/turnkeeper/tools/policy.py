"""Which tools the config's `allow` and `deny` lists admit."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from turnkeeper.config.schema import ToolPolicy


def permits(policies: Iterable[ToolPolicy], name: str) -> bool:
    """Whether every one of `policies` admits the tool `name`."""

    def matches(patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)

    return all(
        not matches(policy.deny) and (not policy.allow or matches(policy.allow))
        for policy in policies
    )
