"""What follows when a job fails: another attempt, a pause, and one word to its chat. All pure."""

from datetime import tzinfo

from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.background.cron.jobs import Job
from turnkeeper.runtime.background.cron.ledger import Firing, Record
from turnkeeper.runtime.background.cron.schedule import At, next_due
from turnkeeper.storage.sql.deliveries import Delivery

PAUSES_MS = tuple(seconds * 1000 for seconds in (30, 60, 300, 900, 3600))
"""After the first failure in a row, the second, and so on."""
RETRY_FOR_MS = 20 * 3600 * 1000
"""Less than the day for which a failed run is kept, since each attempt goes on from the last."""
BETWEEN_NOTICES_MS = 12 * 3600 * 1000

_PASSING = (
    "rate_limit",
    "overloaded",
    "server_error",
    "timeout",
    "unreachable",
    "empty_reply",
    "busy",
)
_LATE_START_MS = 10_000
"""A run starts a little after its time, which must not cost an hourly job every other run."""


def retry_at_ms(job: Job, firing: Firing, outcome: Outcome, failures: int) -> int | None:
    """When a one-off job tries again; `None` if this outcome is its last.

    `job` is the job as it is now. A repeating job needs no retry, as it has its next time.
    """
    at_ms = outcome.ended_at + _pause_ms(failures)
    is_passing = outcome.status == "error" and outcome.error_kind in _PASSING
    is_wanted = job.enabled and is_one_off(job, firing)
    return at_ms if is_passing and is_wanted and at_ms - firing.at_ms < RETRY_FOR_MS else None


def is_one_off(job: Job, firing: Firing) -> bool:
    """Whether this run is the only one of the job's schedule, which has not been moved since."""
    return (
        firing.on_schedule and isinstance(job.schedule, At) and job.schedule == firing.job.schedule
    )


def backed_off(job: Job, firing: Firing, failures: int, zone: tzinfo | None) -> int | None:
    """The job's next time, passing over those that come too soon after a failure."""
    due_ms, earliest_ms = job.next_run_at_ms, firing.at_ms + _pause_ms(failures) - _LATE_START_MS
    if due_ms is None or due_ms > earliest_ms or isinstance(job.schedule, At):
        return due_ms
    return next_due(job.schedule, earliest_ms, zone, job.id)


def notice(record: Record, firing: Firing, outcome: Outcome, now_ms: int) -> Delivery | None:
    """What the job's chat is told of this outcome, if anything.

    It is told once, and again only if the job has worked since and half a day has passed.
    """
    if outcome.status != "error" or not firing.route:
        return None
    if (told_ms := record.told_at_ms) is not None:
        has_worked = (record.succeeded_at_ms or 0) > told_ms
        if not has_worked or now_ms - told_ms < BETWEEN_NOTICES_MS:
            return None
    # A job's name is the operator's own business.
    what = f"The scheduled job “{firing.job.name}”" if firing.to_operator else "A scheduled message"
    goes_on = (
        "" if is_one_off(record.job, firing) else " It stays scheduled, and I will not repeat this."
    )
    return Delivery(
        id=f"{firing.run_id}:failed",
        session_key=firing.session_key,
        run_id=firing.run_id,
        route=firing.route,
        status="error",
        text=f"{what} failed.{goes_on}",
        error_kind=outcome.error_kind,
        origin="cron",
        created_at=now_ms,
    )


def _pause_ms(failures: int) -> int:
    return PAUSES_MS[min(failures, len(PAUSES_MS)) - 1]
