"""Sessions and models as clients see them."""

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.models.model import ModelInfo
from turnkeeper.protocol.messages import Json
from turnkeeper.runtime.handles.info import SessionInfo
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row

_OBJECT = msgspec.json.Decoder(Json)
_CLEARABLE = dict.fromkeys(
    (
        "archivedAt",
        "pinnedAt",
        "pausedAt",
        "label",
        "title",
        "category",
        "displayName",
        "thinkingLevel",
        "verboseLevel",
        "parked",
    )
)
_RUNTIME = {"id": "auto", "source": "implicit"}
_NEVER_FAST = {"effectiveFastMode": False, "effectiveFastModeSource": "default"}


def _thinking(*levels: str) -> Json:
    choices = [{"id": level, "label": level} for level in levels]
    return {"thinkingLevels": choices, "thinkingOptions": levels, "thinkingDefault": "off"}


_PLAIN, _REASONING = _thinking("off"), _thinking("off", "minimal", "low", "medium", "high")


def defaults_of(model: ModelInfo | None) -> Json:
    return {
        "modelProvider": model and model.provider,
        "model": model and model.id,
        "contextTokens": model and model.context_window,
        "agentRuntime": _RUNTIME,
        **(_REASONING if model and model.reasoning else _PLAIN),
    }


def row_of(info: SessionInfo) -> Json:
    """A session as lists show it. Its `model` is the one that would answer next."""
    row, defaults = info.row, defaults_of(info.model)
    listed = replace(
        row, session_file=None, compaction_checkpoints=None, usage_family_session_ids=None
    )
    view: Json = {
        "key": info.key,
        "agentId": info.agent_id,
        "kind": "group" if keys.is_group(info.key) else "direct",
        **defaults,
        **msgspec.to_builtins(listed),
        "updatedAt": row.updated_at,
        "archived": row.archived_at is not None,
        "pinned": row.pinned_at is not None,
        "paused": row.paused_at is not None,
        "unread": row.unread,
        "totalTokensFresh": bool(row.total_tokens_fresh),
        "effectiveResponseUsage": row.response_usage or "off",
        **_NEVER_FAST,
        "hasActiveRun": bool(info.active_run_ids),
        "activeRunIds": info.active_run_ids,
    }
    if info.model and info.model.ref != f"{row.model_provider}/{row.model}":
        view |= defaults
    if info.active_run_ids:
        view["status"] = "running"
    if info.parked:
        view["parked"] = parked_of(info.parked)
    if row.label and not row.display_name:
        view["displayName"] = row.label
    if checkpoints := row.compaction_checkpoints:
        latest = max(reversed(checkpoints), key=lambda each: each.created_at)
        view["compactionCheckpointCount"] = len(checkpoints)
        view["latestCompactionCheckpoint"] = {
            "checkpointId": latest.checkpoint_id,
            "createdAt": latest.created_at,
            "reason": latest.reason,
        }
    return view


def parked_of(parked: RunParked) -> Json:
    """End users are shown every field called `reason`, so the error's text goes by `cause`."""
    return {"kind": parked.kind, "cause": parked.reason, "untilMs": parked.until_ms}


def in_flight(run: Run) -> Json:
    """What a client that comes late has missed of a session's first active run."""
    view: Json = {"runId": run.id, "text": jsontext.well_formed(run.text)}
    return view | {"parked": parked_of(run.parked)} if run.parked else view


def flattened(info: SessionInfo) -> Json:
    """A row for events. Clients merge it into their copy, so a cleared field is there as null."""
    view = row_of(info)
    return {"sessionKey": info.key, **_CLEARABLE, **view, "session": view}


def entry_of(row: Row, stored: bytes | None) -> Json:
    """The row as the store has it, with the fields that we do not know."""
    return jsontext.decode(stored or jsontext.encode(row), _OBJECT)


def model_of(model: ModelInfo) -> Json:
    return {
        "provider": model.provider,
        "id": model.id,
        "name": model.id,
        "api": model.api,
        "contextWindow": model.context_window,
        "reasoning": model.reasoning,
        "input": ["text", "image"] if model.supports_images else ["text"],
    }
