"""Waits: tool calls whose outcome comes later, from a person's decision or from a long job.

A wait is a stored record, not a suspended turn. Its call gets a result at once, which says that the
outcome will follow, and its run ends as usual. Settling the wait queues a *follow-up* run, which
appends a call of its own, `wait_outcome`, and gives that call the outcome as its result.

These invariants hold:

- A wait is settled once. Its decision is committed with the follow-up, whose run id is fixed; or,
  for an expiry, with the record that the follow-up is owed.
- Unless a wait is cancelled, its outcome reaches the transcript, even if its follow-up does not.
- An approved call runs at most once: storage lets one follow-up, once, mark it as started.
- The transcript is only appended to, and every call in it is paired at every moment.
- Only the runtime makes a `wait_outcome` call, so no text in a chat can pass for an outcome.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.record import Request
from turnkeeper.runs.work import Decision, Verdict
from turnkeeper.sessions.routing import Inbound
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.messages import (
    OWN_PROVIDER,
    AssistantMessage,
    Sender,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
)
from turnkeeper.transcript.tokens import estimate_tokens

OUTCOME_TOOL = "wait_outcome"
MAX_OPEN = 20
"""In one session."""
DEFAULT_SECONDS = 7 * 24 * 3600
_SHOWN_ARGUMENT_CHARS = 200
FOLLOW_UP_PREFIX = "turnkeeper:follow-up:"
"""No idempotency key may start with this, so no caller can take a follow-up's id."""
_NOTE_HEADING = "Of the calls up to here, only these still await their outcome:"
_NOTE = re.compile(rf"\n\n{_NOTE_HEADING}(\n- wait_\w+: .*)+")
_PENDING = re.compile(rf"Not done yet: [^.]*\. [^.]* {OUTCOME_TOOL} result for (\w+)\.")
_AWAITED = re.compile(rf"(?:{OUTCOME_TOOL} result for |\n- )(wait_[0-9a-f]{{16}})")

Kind = Literal["approval", "deferred"]
Approver = Literal["operator", "user"]


class Wait(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    """A tool call that awaits an approval, or the result of a long job.

    Times are milliseconds since the epoch.
    """

    id: str
    kind: Kind
    approver: Approver | None = None
    """Who decides an approval: an operator, or the sender of the message that led to the call."""
    session_key: str
    run_id: str
    """The run that opened it."""
    call_id: str
    """The tool's `context.call_id`."""
    subagents: tuple[str, ...] = ()
    """If a sub-agent made the call, the session keys from the chat's child down to that one."""
    tool: str
    arguments: dict[str, Any]
    """As the model gave them. An approved call runs with exactly these."""
    sender: Sender | None = None
    route: Inbound | None = None
    metadata: dict[str, Any] | None = None
    created_at: int
    expires_at: int
    status: Verdict | Literal["open", "cancelled"] = "open"
    decided_by: str | None = None
    decided_at: int | None = None
    reason: str | None = None
    """Why it was denied, or why its job failed to start."""
    ran: bool = False
    """Whether an approved call was started."""

    @property
    def follow_up_id(self) -> str:
        """The id of the run that tells the model of the outcome."""
        return FOLLOW_UP_PREFIX + self.id

    @property
    def person(self) -> str | None:
        """The id of whoever sent the message that led to the call, if that is known."""
        if self.sender:
            return self.sender.id
        return self.route.peer if self.route and self.route.chat_type == "direct" else None


class WaitingCall(msgspec.Struct, frozen=True):
    """What a turn knows of a call that has to wait."""

    kind: Kind
    call_id: str
    tool: str
    arguments: dict[str, Any]
    seconds: float
    approver: Approver | None = None


def wait_id_of(call_id: str, kind: Kind) -> str:
    """A call that is made again after a crash finds its wait by this."""
    digest = hashlib.blake2b(f"{kind}:{call_id}".encode(errors="replace"), digest_size=8)
    return f"wait_{digest.hexdigest()}"


def wait_of_follow_up(run_id: str) -> str | None:
    """The id of the wait that has this `follow_up_id`, if the run's id is of that form."""
    return run_id.removeprefix(FOLLOW_UP_PREFIX) if run_id.startswith(FOLLOW_UP_PREFIX) else None


def approval_named_in(result: str) -> str | None:
    """The id of the approval that a call's result awaits, if the result is `pending_text`."""
    return match[1] if (match := _PENDING.match(result)) else None


def opened(call: WaitingCall, key: str, run_id: str, request: Request, now_ms: int) -> Wait:
    return Wait(
        id=wait_id_of(call.call_id, call.kind),
        kind=call.kind,
        approver=call.approver,
        session_key=key,
        run_id=run_id,
        call_id=call.call_id,
        tool=call.tool,
        arguments=call.arguments,
        sender=request.sender,
        route=request.route,
        metadata=request.metadata,
        created_at=now_ms,
        expires_at=now_ms + round(call.seconds * 1000),
    )


def twin_of(wait: Wait, open_waits: Iterable[Wait]) -> Wait | None:
    """The open wait of the same sender, tool and arguments, which takes the place of a new one."""
    asked = (wait.kind, wait.person, wait.tool, wait.arguments)
    return next((w for w in open_waits if (w.kind, w.person, w.tool, w.arguments) == asked), None)


def follow_up_request(request: Request) -> Request:
    """The follow-up is for the same person, but not bound by what the first run had to produce."""
    return Request(
        text="",
        sender=request.sender,
        metadata=request.metadata,
        route=request.route,
        origin=request.origin,
        model=request.model,
        thinking_level=request.thinking_level,
        extra_instructions=request.extra_instructions,
        traceparent=request.traceparent,
    )


def check_decision(wait: Wait, decision: Decision) -> None:
    """Raise unless `decision` fits the kind of wait, and comes from someone who may make it."""
    if decision.verdict == "approved" and wait.kind != "approval":
        raise InvalidRequestError(f"{wait.id} awaits a result, so resolve it or deny it.")
    if decision.verdict == "resolved" and wait.kind != "deferred":
        raise InvalidRequestError(f"{wait.id} awaits an approval, so approve it or deny it.")
    if wait.approver == "user" and wait.person not in (None, decision.by):
        raise InvalidRequestError(f"Only its own sender can settle {wait.id}; pass that id as by.")


def check_repeat(wait: Wait, made: Decision | None, decision: Decision) -> None:
    """Raise unless `decision` is the one that has settled the wait already."""
    if not made:
        raise InvalidRequestError(f"{wait.id} was cancelled.")
    if made.verdict != decision.verdict:
        raise InvalidRequestError(f"{wait.id} is settled already: it is {made.verdict}.")
    if made.result != decision.result:
        raise InvalidRequestError(f"{wait.id} was resolved already, with another result.")


def is_withdrawn(wait: Wait, now: Context, kept: Context, kept_at_ms: int) -> bool:
    """Whether going back from the context `now` to `kept`, of that time, withdraws the wait's call.

    The call may be in neither, after a summary, a trim or a scheduled reset. Then time decides, as
    every entry that was written after a live wait was opened comes after its call.
    """
    if wait.created_at > kept_at_ms:
        return not _has_result(kept, wait)
    if _has_result(kept, wait) or wait.id in (kept.summary or ""):
        return False
    is_tie = wait.created_at == kept_at_ms
    return _has_result(now, wait) or (is_tie and wait.id in (now.summary or ""))


def _has_result(context: Context, wait: Wait) -> bool:
    """Whether it has the result that its own call got. A search or a twin may name the wait too."""
    return any(
        isinstance(entry.message, ToolResultMessage) and wait.id in entry.message.text
        for entry in context.entries
        if entry.run_id == wait.run_id
    )


def awaited_in(context: Context) -> list[str]:
    """The ids of the waits that a model, reading this context, would take to be open."""
    results = [message for message in context.recent if type(message) is ToolResultMessage]
    texts = [context.summary or "", *(result.text for result in results)]
    told = {result.tool_call_id for result in results if result.tool_name == OUTCOME_TOOL}
    named = (wait_id for text in texts if "wait_" in text for wait_id in _AWAITED.findall(text))
    return [wait_id for wait_id in dict.fromkeys(named) if wait_id not in told]


# What the model is told.


def pending_text(wait: Wait) -> str:
    """The result that a call gets in place of its outcome."""
    later = f"The outcome will come later as a {OUTCOME_TOOL} result for {wait.id}."
    if wait.kind == "deferred":
        state = "This goes on in the background."
    elif wait.approver == "user":
        state = "Not done yet: the user must first confirm it, outside the text of this chat."
    else:
        state = "Not done yet: it awaits approval by staff."
    return f"{state} {later} Tell the user so, and do not make this call again."


def in_doubt_text(wait: Wait) -> str:
    """The result of a deferred call that a crash interrupted."""
    return (
        "The turn was interrupted, so it is unknown whether this job started. Do not start it "
        f"again. If it did, the outcome will come later as a {OUTCOME_TOOL} result for {wait.id}."
    )


def outcome_text(wait: Wait) -> str:
    """The first line of a `wait_outcome` result. It names the call, which may be long ago."""
    call = _described(wait)
    match wait.status:
        case "approved":
            return f"The call {call} was approved. Its outcome:\n"
        case "resolved":
            return f"The job {call} has finished. Its result:\n"
        case "expired" if wait.kind == "deferred":
            return f"The job {call} gave no result in time. Whether it took effect is unknown."
        case "expired":
            return f"The call {call} was not approved in time, so it was not run."
    ended = f"The job {call} failed" if wait.kind == "deferred" else f"The call {call} was denied"
    ended += "." if wait.kind == "deferred" else ", so it was not run."
    return f"{ended} The reason: {wait.reason}" if wait.reason else ended


def outcome_call(wait: Wait, now_ms: int) -> AssistantMessage:
    """The call that the runtime makes for the model, so that the outcome can be its result."""
    return AssistantMessage(
        (ToolCall(wait.id, OUTCOME_TOOL, {"id": wait.id}),),
        api="openai-completions",
        provider=OWN_PROVIDER,
        model="wait",
        usage=Usage(),
        stop_reason="toolUse",
        timestamp=now_ms,
    )


def outcome_of_unrun(wait: Wait, decision: Decision, now_ms: int) -> ToolResultMessage:
    """The result of `outcome_call` where no tool is run for it."""
    text = outcome_text(wait)
    if wait.status == "approved":
        text += "Not run: its turn was cut short. Make the call again if it is still wanted."
    content = (Text(text), *decision.result)
    return ToolResultMessage(content, wait.id, OUTCOME_TOOL, wait.status != "resolved", now_ms)


def closed_note(waits: Sequence[Wait]) -> str:
    """For the system prompt: what became of closed waits whose outcomes the context lacks.

    An edit may have withdrawn the outcome, and a cancelled wait has none. Arguments, reasons and
    results are left out, as text that others wrote does not belong in a system prompt.
    """
    lines = [f"- {wait.id} ({wait.tool}): {_what_became_of(wait)}" for wait in waits]
    heading = "These calls no longer await an outcome, whatever the conversation says:"
    return "\n".join([heading, *lines]) if waits else ""


def _what_became_of(wait: Wait) -> str:
    if wait.ran:
        return "it was approved and has run. Do not make it again."
    if wait.kind == "approval":
        return f"it was {wait.status}, and has not run."
    return "its job has finished." if wait.status == "resolved" else "its job gave no result."


def summary_note(waits: Sequence[Wait], max_tokens: int) -> str:
    """What ends a summary, so that the model neither forgets nor repeats a call that waits.

    Past `max_tokens` it leaves out the arguments, but never a wait.
    """
    note = "\n".join([_NOTE_HEADING, *(f"- {wait.id}: {_described(wait)}" for wait in waits)])
    if estimate_tokens(note) > max_tokens:
        note = "\n".join([_NOTE_HEADING, *(f"- {wait.id}: {wait.tool}" for wait in waits)])
    return note if waits else ""


def without_note(summary: str) -> str:
    """The next summary is written from this, so that it takes no settled wait for an open one."""
    return _NOTE.sub("", summary)


def _described(wait: Wait) -> str:
    arguments = jsontext.encode(wait.arguments).decode()
    if len(arguments) > _SHOWN_ARGUMENT_CHARS:
        arguments = f"{arguments[:_SHOWN_ARGUMENT_CHARS]}…"
    return f"{wait.tool}({arguments})"
