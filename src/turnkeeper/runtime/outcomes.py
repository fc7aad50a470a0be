"""From what a turn did to what its caller is told and its row records. All of this is pure."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Cost, Text, Usage
from turnkeeper.transcript.silence import deliverable

_ROW_STATUS = {"reply": "done", "silence": "done", "error": "failed", "aborted": "killed"}


def outcome_of(
    message: AssistantMessage, entry_id: str, calls: Sequence[Usage], background: bool
) -> Outcome:
    """The outcome that a run's last message stands for, in a live turn and in recovery alike."""
    if message.stop_reason == "aborted":
        return Outcome("aborted", message.text, message_id=entry_id)
    if message.stop_reason == "error":
        return Outcome("error", message.error_message or "", message.error_type, entry_id)
    text = deliverable(message.text, background=background)
    return Outcome(
        "reply" if text.strip() else "silence",
        text,
        message_id=entry_id,
        model=f"{message.provider}/{message.model}",
        stop_reason=message.stop_reason,
        usage=_summed(calls),
    )


def stored_outcome(tail: Sequence[Entry], record: RunRecord, background: bool) -> Outcome | None:
    """The outcome of a run whose last message reached the transcript before a crash.

    That may be the reply of a run that it had joined, and that was given up before it told of it.
    """
    start = next((at for at, entry in enumerate(tail) if entry.id == record.entry_id), len(tail))
    said = [
        (entry.id, entry.message)
        for entry in tail[start:]
        if entry.run_id
        and isinstance(entry.message, AssistantMessage)
        and (entry.run_id == record.run_id or not entry.message.failed)
    ]
    if not said or said[-1][1].tool_calls:
        return None
    calls = [message.usage for _, message in said if message.usage]
    return outcome_of(said[-1][1], said[-1][0], calls, background)


def failure(error: Exception) -> Outcome:
    if isinstance(error, TurnkeeperError):
        return Outcome("error", str(error), error.kind)
    return Outcome(
        "error", f"The turn failed with {type(error).__name__}; see the log.", "internal"
    )


def stop_outcome(stopped: Sequence[str]) -> Outcome:
    text = "Stopped." if stopped else "Nothing was running."
    return Outcome("reply", text, stopped=tuple(stopped))


def closing_message(outcome: Outcome, row: Row | None) -> AssistantMessage:
    """What the transcript records of a turn that failed or was aborted. No model is sent it."""
    aborted = outcome.status == "aborted"
    return AssistantMessage(
        (Text(outcome.text),) if aborted and outcome.text else (),
        api="openai-completions",
        provider=(row and row.model_provider) or "unknown",
        model=(row and row.model) or "unknown",
        usage=Usage(),
        stop_reason=outcome.status,
        timestamp=outcome.ended_at,
        error_message=None if aborted else outcome.text,
        error_type=outcome.error_kind,
    )


def row_after(row: Row, record: RunRecord, outcome: Outcome, **measured: Any) -> Row:
    """Only people keep a session fresh, and heartbeats do not make it unread."""
    origin = record.request.origin if record.request else "system"
    fields = {"updated_at": outcome.ended_at, **measured}
    if origin == "person":
        fields["last_interaction_at"] = max(row.last_interaction_at or 0, record.accepted_at)
    if outcome.started_at is not None and record.request and record.request.respond:
        fields |= {
            "status": "timeout" if outcome.error_kind == "timeout" else _ROW_STATUS[outcome.status],
            "started_at": outcome.started_at,
            "ended_at": outcome.ended_at,
            "runtime_ms": outcome.ended_at - outcome.started_at,
            "aborted_last_run": outcome.status == "aborted",
        }
    if usage := outcome.usage:
        fields |= {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cache_read": usage.cache_read,
            "cache_write": usage.cache_write,
            "estimated_cost_usd": usage.cost.total,
        }
        if origin in ("person", "cron"):
            fields["last_activity_at"] = outcome.ended_at
    return replace(row, **fields)


def _summed(calls: Sequence[Usage]) -> Usage:
    if len(calls) == 1:
        return calls[0]

    def total(parts: Sequence[Usage | Cost], name: str) -> Any:
        return sum(getattr(part, name) for part in parts)

    costs = [call.cost for call in calls]
    counts = {name: total(calls, name) for name in Usage.__struct_fields__ if name != "cost"}
    return Usage(**counts, cost=Cost(*(total(costs, name) for name in Cost.__struct_fields__)))
