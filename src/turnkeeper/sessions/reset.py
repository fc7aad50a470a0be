"""When a session starts afresh, and what its row keeps."""

from datetime import datetime, time, timedelta, tzinfo
from typing import Literal

from msgspec.structs import replace

from turnkeeper.config.schema import ResetPolicy, SessionConfig
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row

DEFAULT_HOUR = 4
DEFAULT_IDLE_MINUTES = 60
MAX_FAMILY_IDS = 100

_NEVER = ResetPolicy("off")

Expiry = Literal["daily", "idle"]


def policy_for(key: str, row: Row, config: SessionConfig) -> ResetPolicy:
    """The channel's policy, else the chat type's over the general one, with defaults filled in.

    A session that no written policy covers is never reset.
    """
    if not (config.reset or config.reset_by_channel or config.reset_by_type or config.idle_minutes):
        return _NEVER
    layers = [config.reset]
    if config.reset_by_channel and (
        by_channel := config.reset_by_channel.get(keys.channel_of(key) or row.last_channel or "")
    ):
        layers = [by_channel]
    elif config.reset_by_type:
        kind = keys.kind_of(key)
        legacy = config.reset_by_type.get("dm") if kind == "direct" else None
        layers.insert(0, config.reset_by_type.get(kind) or legacy)
    given = [layer for layer in layers if layer]
    if not given and not config.idle_minutes:
        return _NEVER
    only_legacy = not given and not config.reset_by_type
    mode = next((layer.mode for layer in given if layer.mode), "idle" if only_legacy else "daily")
    hour = next((layer.at_hour for layer in given if layer.at_hour is not None), DEFAULT_HOUR)
    idle = next((layer.idle_minutes for layer in given if layer.idle_minutes), config.idle_minutes)
    return ResetPolicy(mode, hour, idle or (DEFAULT_IDLE_MINUTES if mode == "idle" else None))


def expiry(row: Row, policy: ResetPolicy, now_ms: int, zone: tzinfo | None) -> Expiry | None:
    """Why a message that arrives now starts a new session, if it does."""
    started = row.session_started_at or row.updated_at
    if policy.mode == "off" or started is None:
        return None
    due: list[tuple[int, Expiry]] = []
    if policy.mode == "daily" and started < (boundary := _last(policy.at_hour or 0, now_ms, zone)):
        due.append((boundary, "daily"))
    if policy.idle_minutes:
        lapses = max(row.last_interaction_at or 0, started) + policy.idle_minutes * 60_000
        if now_ms > lapses:
            due.append((lapses, "idle"))
    return min(due)[1] if due else None


def succeeded(row: Row, session_id: str, now_ms: int) -> Row:
    """The row of the same conversation in another transcript."""
    family = tuple(
        dict.fromkeys((*(row.usage_family_session_ids or ()), row.session_id, session_id))
    )
    return replace(
        row,
        session_id=session_id,
        session_file=None,
        usage_family_session_ids=family[-MAX_FAMILY_IDS:],
        updated_at=now_ms,
    )


def gone_back(row: Row, now_ms: int) -> Row:
    """Going back counts as a fresh start. Otherwise a reset at the next message could undo it."""
    return replace(row, session_started_at=now_ms, updated_at=now_ms)


def reset_row(row: Row, session_id: str, now_ms: int) -> Row:
    """Names, pins, toggles, routing and the user's choice of model stay. Counters start again."""
    return replace(
        succeeded(row, session_id, now_ms),
        session_started_at=now_ms,
        last_interaction_at=now_ms,
        status=None,
        started_at=None,
        ended_at=None,
        runtime_ms=None,
        aborted_last_run=False,
        system_sent=False,
        input_tokens=0,
        output_tokens=0,
        cache_read=None,
        cache_write=None,
        total_tokens=0,
        total_tokens_fresh=True,
        used_tokens=None,
        compaction_error=None,
        compaction_count=0,
        compaction_checkpoints=None,
        memory_flush_at=None,
        memory_flush_compaction_count=None,
        memory_flush_failure_count=None,
    )


def _last(hour: int, now_ms: int, zone: tzinfo | None) -> int:
    """When the clocks last reached `hour`: once a day, even if that hour is skipped or repeated."""
    today = datetime.fromtimestamp(now_ms / 1000, zone).date()
    boundary = int(datetime.combine(today, time(hour), zone).timestamp() * 1000)
    if boundary <= now_ms:
        return boundary
    return int(datetime.combine(today - timedelta(days=1), time(hour), zone).timestamp() * 1000)
