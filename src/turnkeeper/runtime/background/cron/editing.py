"""Making and changing jobs. All of this is pure, and refuses with `InvalidRequestError`."""

import re
from datetime import tzinfo
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from turnkeeper import jsontext
from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.record import Request
from turnkeeper.runtime.background.cron import schedule
from turnkeeper.runtime.background.cron.jobs import (
    AgentTurn,
    Job,
    JobPatch,
    JobState,
    NewJob,
    SystemEvent,
)
from turnkeeper.runtime.background.cron.schedule import At
from turnkeeper.runtime.handles.validate import checked
from turnkeeper.sessions import keys

T = TypeVar("T")

GRACE_MS = 60_000
"""How far in the past a one-off job's time may be, since the request took time to arrive."""

_ALSO_ON_THE_JOB = set(Job.__struct_fields__) & set(JobState.__struct_fields__)


def validated(value: object, shape: type[T]) -> T:
    """`value` as a `shape`, by way of JSON: decoding checks types, and a constructor does not."""
    try:
        return msgspec.json.decode(jsontext.encode(value), type=shape)
    except (TypeError, msgspec.MsgspecError) as error:
        raise InvalidRequestError(f"{error}.") from None


def new_job(new: NewJob, job_id: str, config: Config, now_ms: int, zone: tzinfo | None) -> Job:
    job = _job(validated(new, NewJob), job_id, config, now_ms)
    return with_state(job, next_run_at_ms=_first_due(job, now_ms, zone))


def patched(job: Job, patch: JobPatch, config: Config, now_ms: int, zone: tzinfo | None) -> Job:
    fields = msgspec.to_builtins({name: getattr(job, name) for name in NewJob.__struct_fields__})
    fields = dict(zip(NewJob.__struct_encode_fields__, fields.values(), strict=True))
    changes = msgspec.to_builtins(validated(patch, JobPatch))
    if (payload := changes.get("payload")) and payload["kind"] == fields["payload"]["kind"]:
        changes["payload"] = fields["payload"] | payload
    if delivery := changes.get("delivery"):
        changes["delivery"] = (fields["delivery"] or {"mode": "announce"}) | delivery
    elif delivery is not None:
        del changes["delivery"]
    changed = _job(validated(fields | changes, NewJob), job.id, config, now_ms)
    changed = replace(changed, created_at_ms=job.created_at_ms, state=job.state)
    if (changed.schedule, changed.enabled) == (job.schedule, job.enabled):
        return with_state(changed)
    return with_state(changed, next_run_at_ms=_first_due(changed, now_ms, zone))


def with_state(job: Job, **changes: Any) -> Job:
    state = replace(job.state, **changes)
    return replace(job, state=state, **{name: getattr(state, name) for name in _ALSO_ON_THE_JOB})


def home_key(job: Job, config: Config) -> str:
    """The session that a job is for, whether or not it runs there."""
    target = job.session_target
    named = target.removeprefix("session:") if target.startswith("session:") else job.session_key
    return keys.canonical_key(named or "main", config, job.agent_id)


def run_key(job: Job, config: Config) -> str:
    home = home_key(job, config)
    return f"agent:{keys.agent_of(home)}:cron:{job.id}" if is_isolated(job) else home


def is_isolated(job: Job) -> bool:
    return job.session_target == "isolated"


def request_of(payload: SystemEvent | AgentTurn) -> Request:
    if isinstance(payload, SystemEvent):
        return Request(text=payload.text, origin="system", respond=False)
    return Request(
        text=payload.message,
        origin="cron",
        model=payload.model,
        thinking_level=payload.thinking,
        timeout_seconds=payload.timeout_seconds or None,
    )


def _job(new: NewJob, job_id: str, config: Config, now_ms: int) -> Job:
    checked(request_of(new.payload), None)
    fields: dict[str, Any] = asdict(new) | {
        "schedule": schedule.checked(new.schedule, now_ms),
        "session_target": _target(new),
        "agent_id": new.agent_id and new.agent_id.strip().lower(),
    }
    if new.delete_after_run is None and isinstance(new.schedule, At):
        fields["delete_after_run"] = True
    job = Job(id=job_id, created_at_ms=now_ms, updated_at_ms=now_ms, state=JobState(), **fields)
    home = home_key(job, config)
    if keys.name_of(home).startswith("cron:") and not is_isolated(job):
        raise InvalidRequestError(f"Session {home!r} is named like an isolated job's. Use another.")
    if (agent_id := keys.agent_of(home)) not in config.agents and job.enabled:
        raise InvalidRequestError(f"There is no agent {agent_id!r}.")
    return job if agent_id == config.default_agent_id else replace(job, agent_id=agent_id)


def _target(new: NewJob) -> str:
    is_event = isinstance(new.payload, SystemEvent)
    target = new.session_target or ("main" if is_event else "isolated")
    if target == "current":
        target = f"session:{new.session_key}" if new.session_key else "isolated"
    if not re.fullmatch("main|isolated|session:.+", target):
        raise InvalidRequestError("sessionTarget is main, isolated, current or session:<key>.")
    # Clients look for these words.
    if target == "main" and not is_event:
        raise InvalidRequestError('main cron jobs require payload.kind="systemEvent"')
    if target != "main" and is_event:
        raise InvalidRequestError('isolated and session cron jobs require payload.kind="agentTurn"')
    return target


def _first_due(job: Job, now_ms: int, zone: tzinfo | None) -> int | None:
    if not job.enabled:
        return None
    if not isinstance(job.schedule, At):
        return schedule.next_due(job.schedule, now_ms, zone, job.id)
    if job.schedule.at_ms < now_ms - GRACE_MS:
        raise InvalidRequestError(f"schedule.at is in the past: {job.schedule.at}.")
    return job.schedule.at_ms
