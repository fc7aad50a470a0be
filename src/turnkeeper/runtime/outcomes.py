"""From what a turn did to what its caller is told and its row records. All of this is pure."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Text, Usage
from turnkeeper.turn.progress import Progress

_ROW_STATUS = {"reply": "done", "silence": "done", "error": "failed", "aborted": "killed"}


def outcome_of(progress: Progress, entry_id: str, background: bool) -> Outcome:
    """The outcome of a run that has its last message, in a live turn and in recovery alike."""
    message, usage = progress.messages[-1], progress.usage
    if message.stop_reason == "aborted":
        return Outcome("aborted", progress.text, message_id=entry_id, usage=usage)
    if message.stop_reason == "error":
        text = message.error_message or ""
        return Outcome("error", text, message.error_type, entry_id, usage=usage)
    text = progress.reply(background=background)
    return Outcome(
        "reply" if text else "silence",
        text,
        message_id=entry_id,
        model=f"{message.provider}/{message.model}",
        stop_reason=message.stop_reason,
        usage=usage or Usage(),
        left_out=progress.left_out,
    )


def stored_progress(tail: Sequence[Entry], record: RunRecord) -> Progress:
    """What a run's model had said and used before a crash, for the run to carry on from."""
    return Progress(message for _, message in _stored_messages(tail, record))


def stored_outcome(tail: Sequence[Entry], record: RunRecord, background: bool) -> Outcome | None:
    """The outcome of a run whose last message reached the transcript before a crash.

    That may be the reply of a run that it had joined, and that was given up before it told of it.
    """
    said = _stored_messages(tail, record)
    if not said or said[-1][1].tool_calls:
        return None
    return outcome_of(stored_progress(tail, record), said[-1][0], background)


def _stored_messages(
    tail: Sequence[Entry], record: RunRecord
) -> list[tuple[str, AssistantMessage]]:
    """The model's messages since the run's own, each after the id of its entry."""
    start = next((at for at, entry in enumerate(tail) if entry.id == record.entry_id), len(tail))
    return [
        (entry.id, entry.message)
        for entry in tail[start:]
        if entry.run_id
        and isinstance(entry.message, AssistantMessage)
        and (entry.run_id == record.run_id or not entry.message.failed)
    ]


def failure(error: Exception, usage: Usage | None = None) -> Outcome:
    """The outcome of a run that raised `error`, after model calls that used `usage`."""
    if isinstance(error, TurnkeeperError):
        return Outcome("error", str(error), error.kind, usage=usage)
    text = f"The turn failed with {type(error).__name__}; see the log."
    return Outcome("error", text, "internal", usage=usage)


def stop_outcome(stopped: Sequence[str]) -> Outcome:
    text = "Stopped." if stopped else "Nothing was running."
    return Outcome("reply", text, stopped=tuple(stopped))


def closing_message(outcome: Outcome, row: Row | None, draft: str = "") -> AssistantMessage:
    """What the transcript records of a turn that failed or was aborted.

    `draft` is what had been shown of the unfinished message. No model is sent it.
    """
    aborted = outcome.status == "aborted"
    return AssistantMessage(
        (Text(draft),) if draft else (),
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
        if origin in ("person", "cron") and outcome.status in ("reply", "silence"):
            fields["last_activity_at"] = outcome.ended_at
    return replace(row, **fields)
