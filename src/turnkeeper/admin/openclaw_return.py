"""What someone who goes back to OpenClaw should know first."""

import math
from collections.abc import Iterator, Mapping, Sequence

from turnkeeper.admin.findings import Finding
from turnkeeper.config.files import read_settings
from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import Config, MaintenanceConfig
from turnkeeper.config.tree import Node
from turnkeeper.errors import ConfigError
from turnkeeper.runs.record import RunRecord
from turnkeeper.runs.work import Edit, Message
from turnkeeper.sessions import keys
from turnkeeper.sessions.limits import DEFAULT_AGE_MS, Limits
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import iso_time

_EXCERPT_CHARS = 200


def unanswered(runs: Sequence[RunRecord]) -> Iterator[Finding]:
    waiting = tuple(
        f"{run.session_key}, {iso_time(run.accepted_at)}: {run.request.text[:_EXCERPT_CHARS]}"
        for run in runs
        if isinstance(run.work, Message | Edit) and run.request and not run.outcome
    )
    if waiting:
        message = (
            f"{len(waiting)} message(s) are unanswered. Turnkeeper answers them if it runs within "
            "a day of their arrival; OpenClaw will not."
        )
        yield Finding("unanswered", "note", message, waiting)


def openclaws_maintenance(config: Config) -> MaintenanceConfig:
    """As OpenClaw sees it, which is without `turnkeeper.json`. Blocks."""
    reader = Reader(config.environ, config.path.parent, Node(None, ""))
    try:
        node = read_settings(config.path)["session"]["maintenance"]
        return reader.section(MaintenanceConfig, node)
    except ConfigError:
        return MaintenanceConfig()


def pruned_by_openclaw(
    agent_id: str, rows: Mapping[str, Row], config: MaintenanceConfig, now_ms: int
) -> Iterator[Finding]:
    """Its limits spare groups and threads only: not pinned, archived or main sessions."""
    limits = Limits.of(config)
    age_ms = limits.age.ms if math.isfinite(limits.age.ms) else DEFAULT_AGE_MS
    exposed = sorted(
        (row.updated_at or 0, key) for key, row in rows.items() if not _is_spared(key, row)
    )
    stale = {key: "too old" for at, key in exposed if at and now_ms - at > age_ms}
    excess = max(len(rows) - len(stale) - limits.cap, 0)
    capped = [key for _, key in exposed if key not in stale][:excess]
    doomed = stale | dict.fromkeys(capped, f"over the cap of {limits.cap}")
    if doomed and config.mode == "enforce":
        message = (
            f"OpenClaw would prune {len(doomed)} row(s) of agent {agent_id} once it writes. To "
            'keep them, set session.maintenance.mode to "warn" in openclaw.json before you go back.'
        )
        details = tuple(f"{key}: {why}" for key, why in doomed.items())
        yield Finding("openclaw-prunes", "note", message, details)


def _is_spared(key: str, row: Row) -> bool:
    shared = keys.kind_of(key) == "thread" or keys.chat_type_of(key) in ("group", "channel")
    shared = shared or row.chat_type in ("group", "channel", "thread")
    return shared and not keys.is_synthetic(key)
