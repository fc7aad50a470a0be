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
from typing import Annotated, Any, Literal

import msgspec

from turnkeeper.access.token_filter import View
from turnkeeper.protocol.messages import MAX_TEXT_CHARS, Json
from turnkeeper.runs.record import Outcome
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


def reply(run_id: str, entries: Sequence[Entry], view: View) -> Json:
    """A stored reply. The `metadata` of one that failed has the cause as `error`."""
    parts = reply_parts(entries, view)
    message = {"id": reply_id_of(run_id), "role": "assistant", "parts": parts}
    last = entries[-1].message
    if isinstance(last, AssistantMessage) and last.stop_reason == "error":
        return message | {
            "metadata": {"error": view.cause(last.error_message or "", last.error_type)}
        }
    return message


def reply_parts(
    entries: Sequence[Entry],
    view: View,
    live_text: str = "",
    progress: Mapping[str, str] | None = None,
) -> list[Json]:
    """What `view` shows of a run's entries, one step for each of the model's messages.

    `live_text` is the run's text so far, whose end may not be stored yet. `progress` has the
    latest report of each tool that is still running, by call id.
    """
    parts: list[Json] = []
    calls: dict[str, int] = {}
    """By call id, where its part is."""
    said: list[AssistantMessage] = []
    for entry in entries:
        match message := entry.message:
            case AssistantMessage() if view.shows(entry):
                said.append(message)
                text = _trimmed(deliverable(message.text))
                shown_calls = list(filter(view.shows_block, message.tool_calls))
                parts += [_STEP] if text or shown_calls else []
                parts += [_text(text) | {"state": "done"}] if text else []
                for call in shown_calls:
                    calls[call.id] = len(parts)
                    parts.append(_call(call, view, (progress or {}).get(call.id)))
            case ToolResultMessage() if (at := calls.get(message.tool_call_id)) is not None:
                parts[at] = _answered(parts[at], message, view)
                parts += filter(None, map(_file, message.blocks if view.shows_tool_data else ()))
    stored_text = Progress(said).text.rstrip() if said else ""
    if live_text.startswith(stored_text) and (draft := _trimmed(live_text[len(stored_text) :])):
        parts += [_STEP, _text(draft) | {"state": "streaming"}]
    return parts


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
    if before is None:
        name = part["type"].removeprefix("tool-")
        yield {"type": "tool-input-available", **call, "toolName": name, "input": part["input"]}
    match part["state"]:
        case "output-available":
            output: Json = {key: part[key] for key in ("output", "preliminary") if key in part}
            yield {"type": "tool-output-available", **call, **output}
        case "output-error":
            yield {"type": "tool-output-error", **call, "errorText": part["errorText"]}


def _call(call: ToolCall, view: View, progress: str | None) -> Json:
    """`providerExecuted` tells the page that the tool is not its to run."""
    part: dict[str, Any] = {"type": f"tool-{call.name}", "toolCallId": call.id}
    part |= {"input": call.arguments if view.shows_tool_data else {}, "providerExecuted": True}
    if progress is None:
        return part | {"state": "input-available"}
    return part | {"state": "output-available", "output": progress, "preliminary": True}


def _answered(part: Json, result: ToolResultMessage, view: View) -> Json:
    call = {name: value for name, value in part.items() if name not in ("output", "preliminary")}
    text = result.text[:MAX_TEXT_CHARS] if view.shows_tool_data else ""
    if result.is_error:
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
