"""`session.maintenance` with its defaults filled in, and which rows no limit may touch."""

import math

import msgspec

from turnkeeper.config.schema import MaintenanceConfig
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row

DEFAULT_AGE_MS = 30 * 86_400_000
DEFAULT_CAP = 500
PROBE_AGE_MS = 86_400_000
PROBE_PREFIX = "explicit:model-run-"
_SHARED_CHATS = ("group", "channel", "room", "thread")


class Age(msgspec.Struct, frozen=True):
    """How long something is kept. Unless it is `written` in the config, people's data is spared."""

    ms: float
    written: bool

    def is_past(self, since: int | None, now_ms: int, *, personal: bool) -> bool:
        return (self.written or not personal) and since is not None and now_ms - since > self.ms


class Limits(msgspec.Struct, frozen=True):
    age: Age
    reset_age: Age
    cap: int
    cap_written: bool
    max_bytes: int | None
    target_bytes: int

    @classmethod
    def of(cls, config: MaintenanceConfig) -> "Limits":
        age = _age(config.prune_after, Age(DEFAULT_AGE_MS, False))
        return cls(
            age,
            _age(config.reset_archive_retention, age),
            config.max_entries or DEFAULT_CAP,
            config.max_entries is not None,
            config.max_disk_bytes,
            config.high_water_bytes or (config.max_disk_bytes or 0) * 4 // 5,
        )

    @property
    def high_water(self) -> int:
        """The count at which a write sets off the cap, so that rows go in batches."""
        return self.cap + (1 if self.cap < 50 else max(25, math.ceil(self.cap / 10)))

    @property
    def shortest_age_ms(self) -> float:
        return min(self.age.ms, self.reset_age.ms)

    def applies_to(self, key: str) -> bool:
        """Whether the age or the cap could remove this key's row."""
        return self.age.written or self.caps(key)

    def caps(self, key: str) -> bool:
        """Whether this key's row uses up the cap, unless it is protected."""
        return self.cap_written or keys.is_synthetic(key)


def is_protected(key: str, row: Row, main_key: str) -> bool:
    if row.pinned_at is not None or row.archived_at is not None or keys.name_of(key) == main_key:
        return True
    shared = row.chat_type in _SHARED_CHATS or keys.kind_of(key) != "direct"
    return shared and not keys.is_synthetic(key)


def is_probe(key: str) -> bool:
    return keys.is_synthetic(key) and keys.name_of(key).startswith(PROBE_PREFIX)


def _age(seconds: float | None, default: Age) -> Age:
    return default if seconds is None else Age(seconds * 1000, True)
