"""Pure translations between a run, its entries in the transcript, its outcome and its row."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.record import Outcome, Request, RunRecord
from turnkeeper.runs.settings import UNNAMED
from turnkeeper.runs.work import Compact, Edit, Message, Retry, asks_for_a_reply
from turnkeeper.sessions import alerts, keys
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.background import is_heartbeat
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    OWN_PROVIDER,
    SAID,
    AssistantMessage,
    Text,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnkeeper.turn.progress import Progress

SYSTEM_EVENT = "turnkeeper:system-event"
PAUSED = "paused"
"""The `stop_reason` of a run that no model answered, because a person has taken over."""

_ROW_STATUS = {"reply": "done", "silence": "done", "error": "failed", "aborted": "killed"}


def outcome_of(progress: Progress, entry_id: str, request: Request | None) -> Outcome:
    """The outcome of a run that has its last message, in a live turn and in recovery alike."""
    message, usage = progress.messages[-1], progress.usage
    if message.stop_reason == "aborted":
        return Outcome("aborted", progress.text, message_id=entry_id, usage=usage)
    if message.stop_reason == "error":
        text = message.error_message or ""
        return Outcome("error", text, message.error_type, entry_id, usage=usage)
    output = request.output if request else None
    background = not request or request.origin != "person"
    text = message.text if output else progress.reply(background=background)
    return Outcome(
        "reply" if text else "silence",
        text,
        message_id=entry_id,
        model=f"{message.provider}/{message.model}",
        stop_reason=message.stop_reason,
        usage=usage or Usage(),
        left_out=progress.left_out,
        output_type=(output.type_name or UNNAMED) if output else None,
    )


def shared(outcome: Outcome, leader_id: str) -> Outcome:
    """The outcome of a run that had joined the turn of `leader_id`, whose own is `outcome`."""
    if outcome.status in ("reply", "silence"):
        return Outcome("silence", answered_by=leader_id, ended_at=outcome.ended_at)
    return replace(outcome, answered_by=leader_id, usage=None, waits=())


def stored_progress(tail: Sequence[Entry], record: RunRecord) -> Progress:
    """What a run's model had said and used before a crash, for the run to carry on from."""
    progress = Progress(message for _, message in _stored_messages(tail, record))
    for entry in tail:
        if entry.run_id == record.run_id and isinstance(entry.message, ToolResultMessage):
            progress.count_result(entry.message)
    return progress


def stored_outcome(tail: Sequence[Entry], record: RunRecord) -> Outcome | None:
    """The outcome of a run whose last entry reached the transcript before a crash.

    That may be the reply of a run that it had joined, and that was given up before it told of it.
    """
    if not asks_for_a_reply(record.work):
        if not (made := next((entry for entry in tail if entry.id == record.entry_id), None)):
            return None
        is_command = isinstance(record.work, Compact) and record.request
        text = "Compacted." if is_command else made.summary or ""
        return Outcome("reply", text, message_id=record.entry_id)
    said = [] if _is_as_assistant(record) else _stored_messages(tail, record)
    if not said or said[-1][1].tool_calls:
        return None
    last, _ = said[-1]
    outcome = outcome_of(stored_progress(tail, record), last.id, record.request)
    if isinstance(record.work, Retry) and last.run_id and last.run_id != record.run_id:
        return shared(outcome, last.run_id)  # Another node let that run in just ahead of this one.
    return outcome


def _stored_messages(
    tail: Sequence[Entry], record: RunRecord
) -> list[tuple[Entry, AssistantMessage]]:
    """The model's messages since the one that the run answers, each after its entry.

    A retry's reply includes what the failed run had said, but that run has reported its own usage.
    """
    work = record.work
    message_id = work.message_id if isinstance(work, Retry) else record.entry_id
    start = next((at for at, entry in enumerate(tail) if entry.id == message_id), len(tail))
    said = []
    for entry in tail[start:]:
        if entry.run_id and isinstance(message := entry.message, AssistantMessage):
            if entry.run_id == record.run_id:
                said.append((entry, message))
            elif not (message.failed or message.is_said):
                is_retry = isinstance(work, Retry)
                said.append((entry, replace(message, usage=None) if is_retry else message))
    return said


def is_request(entry: Entry) -> bool:
    """Whether the entry is one that a run's message becomes."""
    if isinstance(message := entry.message, AssistantMessage):
        return message.provider == OWN_PROVIDER
    return isinstance(message, UserMessage) or entry.type == "custom_message"


def _is_as_assistant(record: RunRecord) -> bool:
    return isinstance(record.work, Message) and record.work.as_assistant


def message_entry(record: RunRecord) -> Entry:
    """The entry that holds a run's message."""
    request, run_id = record.request, record.run_id
    assert request is not None
    if request.origin == "system":
        return Entry(
            "custom_message",
            record.entry_id,
            run_id=run_id,
            custom_type=SYSTEM_EVENT,
            content=f"System: {request.text}",
            display=False,
        )
    text = (Text(request.text),) if request.text else ()
    if _is_as_assistant(record):
        said = AssistantMessage(
            text,
            api="openai-completions",
            provider=OWN_PROVIDER,
            model=SAID,
            usage=Usage(),
            stop_reason="stop",
            timestamp=record.accepted_at,
            sender=request.sender,
        )
        return Entry("message", record.entry_id, run_id=run_id, message=said)
    route, files = request.route, (*request.images, *request.files)
    message = UserMessage(
        (*text, *files) if files else request.text,
        timestamp=record.accepted_at,
        idempotency_key=f"{run_id}:user",
        sender=request.sender,
        metadata=request.metadata,
        in_group=route.chat_type != "direct" if route else keys.is_group(record.session_key),
    )
    # A run that was aborted while it waited has no closing message to say so.
    stopped = bool(request.respond and record.outcome and record.outcome.status == "aborted")
    entry = Entry("message", record.entry_id, run_id=run_id, message=message, stopped=stopped)
    if isinstance(edit := record.work, Edit):
        return replace(entry, replaces=edit.replaced_id, parent_id=edit.parent_id or UNSET)
    return entry


def failure(error: Exception, usage: Usage | None = None) -> Outcome:
    """The outcome of a run that raised `error`, after model calls that used `usage`."""
    if isinstance(error, TurnkeeperError):
        return Outcome("error", str(error), error.kind, usage=usage)
    text = f"The turn failed with {type(error).__name__}; see the log."
    return Outcome("error", text, "internal", usage=usage)


def stop_outcome(stopped: Sequence[str]) -> Outcome:
    text = "Stopped." if stopped else "Nothing was running."
    return Outcome("reply", text, stopped=tuple(stopped))


def closing_message(
    outcome: Outcome, row: Row | None, now_ms: int, draft: str = ""
) -> AssistantMessage:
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
        timestamp=now_ms,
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
    elif outcome.status == "error":  # It never began, as when the write lock was not to be had.
        fields["status"] = "failed"
    if usage := outcome.usage:
        fields |= {
            "input_tokens": usage.input,
            "output_tokens": usage.output,
            "cache_read": usage.cache_read,
            "cache_write": usage.cache_write,
        }
        if origin in ("person", "cron") and outcome.status in ("reply", "silence"):
            fields["last_activity_at"] = outcome.ended_at
    route = record.request and record.request.route
    if route and outcome.status == "reply" and is_heartbeat(record.run_id):
        row = alerts.with_alert(row, route, outcome.text, outcome.ended_at)
    return replace(row, **fields)
