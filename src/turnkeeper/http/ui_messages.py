"""The AI SDK's UI messages: as a client sends them, as history, and as a stream. All pure.

Invariants:

- `reply_parts` is the only code that turns entries into a reply's parts. The history shows those
  parts, and `Chunker` streams the changes between one list of them and the next. So a streamed
  reply and the same reply after a reload are equal.
- A person's message keeps the id that their client gave it. That id is its run's id, or after an
  edit or a regenerate, the start of it. A reply's id is made from its run's id. Both therefore
  survive a restart.
- No optional field is ever null, because the client refuses that.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

import msgspec

from turnkeeper.access.token_filter import View
from turnkeeper.protocol.messages import MAX_TEXT_CHARS, Json
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.waits import OUTCOME_TOOL, Wait, approval_named_in
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Image,
    Text,
    ToolCall,
    ToolResultMessage,
)
from turnkeeper.transcript.silence import deliverable
from turnkeeper.turn.progress import Progress

_AGAIN = "~again~"
_STEP: Json = {"type": "step-start"}
_FINISH_REASONS = {"length": "length", "filtered": "content-filter", "refused": "content-filter"}

Id = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Approval(msgspec.Struct, frozen=True):
    id: Id
    approved: bool | None = None
    reason: str | None = None


class Part(msgspec.Struct, frozen=True, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    state: str | None = None
    approval: Approval | None = None


class UiMessage(msgspec.Struct, frozen=True):
    id: Id
    role: Literal["user", "assistant", "system"]
    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        return "\n\n".join(part.text for part in self.parts if part.type == "text")


class ChatPost(msgspec.Struct, frozen=True, rename="camel"):
    """The body of `POST /api/chat`. Other fields pass, because pages add their own."""

    id: str
    messages: tuple[msgspec.Raw, ...] = ()
    """The client's copy of the history. Only the message that the request is about is decoded."""
    message: UiMessage | None = None
    """In place of `messages`, from a page that sends only that message."""
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: Id | None = None


def run_id_again(message_id: str, nonce: str) -> str:
    """The id of a run that edits or regenerates the client's message `message_id`."""
    return f"{message_id}{_AGAIN}{nonce}"


def message_id_of(run_id: str) -> str:
    """The client's id for the person's message that a run answers."""
    return run_id.partition(_AGAIN)[0]


def reply_id_of(run_id: str) -> str:
    return f"{run_id}:reply"


def user_message(run_id: str, blocks: Sequence[Block]) -> Json:
    parts = [_text(b.text) if isinstance(b, Text) else _file(b) for b in blocks]
    return {"id": message_id_of(run_id), "role": "user", "parts": list(filter(None, parts))}


def reply(run_id: str, entries: Sequence[Entry], view: View, approvals: Mapping[str, Wait]) -> Json:
    """A stored reply. The `metadata` of one that failed has the cause as `error`."""
    parts = reply_parts(entries, view, approvals)
    message: Json = {"id": reply_id_of(run_id), "role": "assistant", "parts": parts}
    last = entries[-1].message
    if isinstance(last, AssistantMessage) and last.stop_reason == "error":
        message["metadata"] = {"error": view.cause(last.error_message or "", last.error_type)}
    return message


def reply_parts(
    entries: Sequence[Entry],
    view: View,
    approvals: Mapping[str, Wait],
    progress: Mapping[str, str] | None = None,
) -> list[Json]:
    """What `view` shows of a reply's entries, one step for each of the model's messages.

    `approvals` has, by id, the waits that the caller decides, and `progress` the latest report of
    each running tool, by call id.
    """
    parts = _Parts(view, approvals, progress or {})
    for entry in entries:
        if isinstance(entry.message, AssistantMessage):
            parts.add_step(entry.message)
        elif isinstance(entry.message, ToolResultMessage):
            parts.add_result(entry.message)
    return parts.all


def stored_text(entries: Sequence[Entry], run_id: str) -> str:
    """The start of a run's text that `entries` hold."""
    messages = [entry.message for entry in entries if entry.run_id == run_id]
    return Progress([each for each in messages if isinstance(each, AssistantMessage)]).text.rstrip()


def draft_parts(text: str, stored: str) -> list[Json]:
    """The step that is being written: what a run's `text` has beyond its `stored_text`."""
    draft = _trimmed(text[len(stored) :]) if text.startswith(stored) else ""
    return [_STEP, _text(draft) | {"state": "streaming"}] if draft else []


class _Parts:
    """A reply's parts, built from its messages in order. A part is only changed or appended."""

    def __init__(
        self, view: View, approvals: Mapping[str, Wait], progress: Mapping[str, str]
    ) -> None:
        self._view, self._approvals, self._progress = view, approvals, progress
        self.all: list[Json] = []
        self._step_at = 0
        """Where the parts of the latest step begin."""
        self._calls: dict[str, ToolCall] = {}
        self._places: dict[str, int] = {}
        """Where each call's part is: by the call's id, and for an approval by the wait's too."""

    def add_step(self, message: AssistantMessage) -> None:
        self._step_at = len(self.all)
        if text := _trimmed(deliverable(message.text)):
            self._append(_text(text) | {"state": "done"})
        for call in message.tool_calls:
            # A follow-up's own call has its wait's id, and its result is that of the approved call.
            if not (call.name == OUTCOME_TOOL and call.id in self._approvals):
                self._calls[call.id] = call
                self._places.pop(call.id, None)  # Some models number each message's calls from 0.
                if self._view.shows_block(call):
                    self._put(call.id, _call(call, self._view.shows_tool_data))
            at, report = self._places.get(call.id), self._progress.get(call.id)
            if at is not None and report is not None and self._view.shows_block(call):
                self.all[at] |= {"state": "output-available", "output": report, "preliminary": True}

    def add_result(self, result: ToolResultMessage) -> None:
        call_id, shows_data = result.tool_call_id, self._view.shows_tool_data
        call, wait = (
            self._calls.get(call_id),
            self._approvals.get(approval_named_in(result.text) or ""),
        )
        if call and wait and wait.call_id == call.unique_id:
            # Whoever is asked to approve a call sees its arguments, whatever else is hidden.
            self._put(call_id, _call(call, shows_arguments=True) | _approval(wait))
            self._places[wait.id] = self._places[call_id]
        elif (at := self._places.get(call_id)) is not None:
            if self.all[at]["state"] != "output-denied":
                text = result.text[:MAX_TEXT_CHARS] if shows_data and not wait else ""
                self.all[at] = _answered(self.all[at], text, is_error=result.is_error)
            for file in filter(None, map(_file, result.blocks if shows_data else ())):
                self._append(file)

    def _put(self, call_id: str, part: Json) -> None:
        if call_id in self._places:
            self.all[self._places[call_id]] = part
        else:
            self._append(part)
            self._places[call_id] = len(self.all) - 1

    def _append(self, part: Json) -> None:
        self.all += [_STEP, part] if len(self.all) == self._step_at else [part]


class Chunker:
    """Turns each new state of a reply's parts into the chunks that bring a client there."""

    def __init__(self, sent: Sequence[Json] = ()) -> None:
        """`sent` are the parts that the client has already."""
        self._sent = list(sent)
        self._outage: str | None = None

    def outage(self, kind: str | None) -> Iterator[Json]:
        """Tell the page's `onData` that the run waits for a model, and when it no longer does."""
        if kind != self._outage:
            self._outage = kind
            data = {"waiting": kind is not None, "kind": kind}
            yield {"type": "data-outage", "data": data, "transient": True}

    def chunks(self, parts: Sequence[Json]) -> Iterator[Json]:
        if self._must_take_back(parts):
            yield {"type": "reset-step"}
            self._sent.pop()
        for at, part in enumerate(parts):
            before = self._sent[at] if at < len(self._sent) else None
            if part == before:
                continue
            self._sent[at : at + 1] = [part]
            if part["type"] == "text":
                yield from _text_chunks(str(at), before, part)
            elif "toolCallId" in part:
                yield from _tool_chunks(before, part)
            else:
                yield {"type": "start-step"} if part == _STEP else part

    def _must_take_back(self, parts: Sequence[Json]) -> bool:
        """Whether the text that is being streamed has been withdrawn, as by a retry."""
        if not self._sent or self._sent[-1].get("state") != "streaming":
            return False
        at = len(self._sent) - 1
        return at >= len(parts) or not parts[at].get("text", "").startswith(self._sent[at]["text"])


def last_chunk(outcome: Outcome, view: View) -> Json:
    if outcome.status == "error":
        return {"type": "error", "errorText": view.cause(outcome.text, outcome.error_kind)}
    if outcome.status == "aborted":
        return {"type": "abort"}
    return {
        "type": "finish",
        "finishReason": _FINISH_REASONS.get(outcome.stop_reason or "", "stop"),
    }


def said_by_gateway(text: str) -> list[Json]:
    """The parts of a reply that is not stored, such as a slash command's."""
    return [_STEP, _text(text) | {"state": "done"}]


def _text_chunks(part_id: str, before: Json | None, part: Json) -> Iterator[Json]:
    if before is None:
        yield {"type": "text-start", "id": part_id}
    if delta := part["text"][len(before["text"]) if before else 0 :]:
        yield {"type": "text-delta", "id": part_id, "delta": delta}
    if part["state"] == "done":
        yield {"type": "text-end", "id": part_id}


def _tool_chunks(before: Json | None, part: Json) -> Iterator[Json]:
    call = {"toolCallId": part["toolCallId"], "providerExecuted": True}
    if before is None or before["input"] != part["input"]:
        name = part["type"].removeprefix("tool-")
        yield {"type": "tool-input-available", **call, "toolName": name, "input": part["input"]}
    approval, known = part.get("approval"), (before or {}).get("approval")
    if approval and not known:
        yield {"type": "tool-approval-request", **call, "approvalId": approval["id"]}
    if approval and approval != known and "approved" in approval:
        verdict = {key: value for key, value in approval.items() if key != "id"}
        yield {"type": "tool-approval-response", "approvalId": approval["id"], **verdict}
    match part["state"]:
        case "output-available":
            output: Json = {key: part[key] for key in ("output", "preliminary") if key in part}
            yield {"type": "tool-output-available", **call, **output}
        case "output-error":
            yield {"type": "tool-output-error", **call, "errorText": part["errorText"]}
        case "output-denied":
            yield {"type": "tool-output-denied", **call}


def _call(call: ToolCall, shows_arguments: bool) -> Json:
    """`providerExecuted` tells the page that the tool is not its to run."""
    return {
        "type": f"tool-{call.name}",
        "toolCallId": call.unique_id or call.id,
        "state": "input-available",
        "input": call.arguments if shows_arguments else {},
        "providerExecuted": True,
    }


def _approval(wait: Wait) -> Json:
    if wait.status == "open":
        return {"state": "approval-requested", "approval": {"id": wait.id}}
    is_approved, reason = wait.status == "approved", {"reason": wait.reason} if wait.reason else {}
    approval = {"id": wait.id, "approved": is_approved, **reason}
    return {"state": "approval-responded" if is_approved else "output-denied", "approval": approval}


def _answered(part: Json, text: str, *, is_error: bool) -> Json:
    call = {name: value for name, value in part.items() if name not in ("output", "preliminary")}
    if is_error:
        return call | {"state": "output-error", "errorText": text or "The tool failed."}
    return call | {"state": "output-available", "output": text}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _file(block: Block) -> Json | None:
    if not isinstance(block, Image | Document):
        return None
    url = f"data:{block.mime_type};base64,{block.data}"
    name = {"filename": block.name} if isinstance(block, Document) and block.name else {}
    return {"type": "file", "mediaType": block.mime_type, "url": url, **name}


def _trimmed(text: str) -> str:
    """Without the blank lines that join a run's messages, so a draft is a start of its message."""
    return text.lstrip("\n").rstrip()
