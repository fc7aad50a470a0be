"""A run's steps, as pure changes to its job's record: claimed, submitted, finished."""

from datetime import tzinfo
from typing import Any, Literal

from msgspec.structs import replace

from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.background.cron.editing import with_state
from turnkeeper.runtime.background.cron.failures import backed_off, is_one_off, notice
from turnkeeper.runtime.background.cron.jobs import Delivery, DeliveryStatus, Job
from turnkeeper.runtime.background.cron.ledger import Change, Firing, Record
from turnkeeper.runtime.background.cron.reports import (
    CronEvent,
    DeliveryTrace,
    Destination,
    RunUsage,
)
from turnkeeper.runtime.background.cron.schedule import next_due
from turnkeeper.sessions.rows import Row, new_row

SUMMARY_CHARS = 2000
NO_ROUTE = "The job names no channel and recipient, and there is no last route to use."


def due_run_id(job: Job, now_ms: int) -> str | None:
    """If the job is due, the idempotency key of that time: the same for every scheduler."""
    due_ms = job.next_run_at_ms
    return f"cron:{job.id}:{due_ms}" if due_ms is not None and due_ms <= now_ms else None


def rescheduled(record: Record, now_ms: int, zone: tzinfo | None) -> Record:
    """The record with the job's first due time after now. Times that were missed are dropped."""
    job = replace(record.job, updated_at_ms=now_ms)
    due_ms = next_due(job.schedule, now_ms, zone, job.id) if job.enabled else None
    return replace(record, job=with_state(job, next_run_at_ms=due_ms))


def claimed(record: Record, firing: Firing, zone: tzinfo | None) -> Change:
    """The job is running. Its next time is set now, so a crash cannot make it due again."""
    job = (rescheduled(record, firing.at_ms, zone) if firing.on_schedule else record).job
    job = with_state(job, running_at_ms=firing.at_ms)
    return Change(
        replace(record, job=job, firing=firing, preferences=None),
        _event(firing, job, "started", firing.at_ms),
    )


def submitted(record: Record, run_id: str) -> Change | None:
    firing = record.firing
    if not firing or firing.run_id != run_id or firing.submitted:
        return None
    return Change(replace(record, firing=replace(firing, submitted=True)))


def finished(
    record: Record,
    run_id: str,
    outcome: Outcome,
    session_id: str | None,
    now_ms: int,
    zone: tzinfo | None,
) -> Change | None:
    """The run has ended: log it, and back off, disable or remove the job."""
    job, firing = record.job, record.firing
    if not firing or firing.run_id != run_id:
        return None  # Another scheduler has logged it.
    ok = outcome.status in ("reply", "silence")
    error = None if ok else outcome.text if outcome.status == "error" else "The run was aborted."
    duration_ms = max((outcome.ended_at or now_ms) - firing.at_ms, 0)
    delivery = firing.job.delivery or Delivery("none")
    lost = delivery.mode == "announce" and not firing.route
    delivery_status: DeliveryStatus = "not-requested"
    if firing.route or lost:
        delivery_status = (
            "unknown" if firing.route and outcome.status == "reply" else "not-delivered"
        )
    spent, told = is_one_off(job, firing), notice(record, firing, outcome, now_ms)
    failures = 0 if ok else (job.state.consecutive_errors or 0) + 1
    due_ms = job.next_run_at_ms
    if failures and firing.on_schedule:
        due_ms = backed_off(job, firing, failures, zone)
    job = with_state(
        replace(
            job, updated_at_ms=max(job.updated_at_ms, now_ms), enabled=job.enabled and not spent
        ),
        running_at_ms=None,
        next_run_at_ms=due_ms,
        last_run_at_ms=firing.at_ms,
        last_run_status="ok" if ok else "error",
        last_status="ok" if ok else "error",
        last_error=error,
        last_duration_ms=duration_ms,
        last_delivery_status=delivery_status,
        last_failure_notification_delivery_status="unknown" if told else "not-requested",
        consecutive_errors=failures,
        consecutive_skipped=0,
    )
    provider, _, model = (outcome.model or "").partition("/")
    used = outcome.usage
    intended = Destination(
        delivery.channel or "last", delivery.to, "explicit" if delivery.to else "last"
    )
    event = replace(
        _event(firing, job, "finished", now_ms),
        status=job.last_run_status,
        summary=(outcome.text[:SUMMARY_CHARS] or None) if ok else None,
        error=error,
        duration_ms=duration_ms,
        session_id=session_id,
        provider=provider or None,
        model=model or None,
        usage=used and RunUsage(used.input, used.output, used.prompt_tokens + used.output),
        delivery_status=delivery_status,
        delivery_error=NO_ROUTE if lost else None,
        delivery=DeliveryTrace(intended),
    )
    after = Record(
        job,
        succeeded_at_ms=now_ms if ok else record.succeeded_at_ms,
        told_at_ms=now_ms if told else record.told_at_ms,
    )
    return Change(None if spent and ok and job.delete_after_run else after, event, told)


def fresh_row(preferences: Row | None, session_id: str, now_ms: int) -> Row:
    return replace(new_row(session_id, now_ms), **_preferred(preferences or Row()))


def preferences_of(row: Row) -> Row:
    return Row(**_preferred(row))


def _preferred(previous: Row) -> dict[str, Any]:
    """An isolated run keeps its user's preferences, and no route, policy or privilege."""
    kept = ["thinking_level", "fast_mode", "verbose_level", "reasoning_level", "trace_level"]
    kept += ["response_usage", "label", "display_name", "paused_at"]
    if previous.chosen_model:
        kept += ["provider_override", "model_override", "model_override_source"]
    if previous.auth_profile_override_source == "user":
        kept += ["auth_profile_override", "auth_profile_override_source"]
    return {name: getattr(previous, name) for name in kept}


def _event(firing: Firing, job: Job, action: Literal["started", "finished"], ts: int) -> CronEvent:
    return CronEvent(
        job_id=job.id,
        action=action,
        ts=ts,
        job=job,
        job_name=job.name,
        next_run_at_ms=job.next_run_at_ms,
        run_id=firing.run_id,
        run_at_ms=firing.at_ms,
        session_key=firing.session_key,
    )
