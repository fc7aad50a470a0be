"""Transcript entries as clients see them: bounded, and with the fields that we do not know."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.transcript.entries import Entry, epoch_ms
from turnkeeper.transcript.messages import (
    GATEWAY_PROVIDER,
    AssistantMessage,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnkeeper.transcript.silence import deliverable

Json = dict[str, Any]

MAX_TEXT_CHARS = 8000
MAX_MESSAGE_BYTES = 128 * 1024
MAX_PAGE_BYTES = 6 * 1024 * 1024

_OBJECT = msgspec.json.Decoder(Json)


def said(text: str, timestamp: int) -> Json:
    """The assistant's text, as `chat` events carry it."""
    return {"role": "assistant", "content": _blocks(text), "timestamp": timestamp}


def said_by_gateway(text: str, timestamp: int) -> Json:
    """As `said`, for text that no model wrote, such as a command's reply."""
    marks = {"provider": GATEWAY_PROVIDER, "model": "gateway-injected", "stopReason": "stop"}
    return said(text, timestamp) | marks | {"api": "openai-responses", "usage": Usage()}


def page_of(
    entries: Sequence[Entry], max_chars: int = MAX_TEXT_CHARS, last_seq: int | None = None
) -> list[Json]:
    """As many of the newest as fit a page, oldest first. `last_seq` is the newest one's place."""
    page: list[Json] = []
    room = MAX_PAGE_BYTES
    for back, entry in enumerate(reversed(entries)):
        message, size = _bounded_with_size(entry, max_chars, last_seq and last_seq - back)
        if (room := room - size) < 0:
            break
        page.append(message)
    return page[::-1]


def bounded(entry: Entry, max_chars: int = MAX_TEXT_CHARS) -> Json:
    """A message with no attachment's bytes, and of no more than `MAX_MESSAGE_BYTES`."""
    return _bounded_with_size(entry, max_chars, None)[0]


def _bounded_with_size(entry: Entry, max_chars: int, seq: int | None) -> tuple[Json, int]:
    message = message_of(entry, max_chars, seq)
    for block in _blocks_in(message):
        if block.get("type") in ("image", "document") and isinstance(block.get("data"), str):
            size = len(block.pop("data")) * 3 // 4  # Or the reader has left it out already.
            block |= {"omitted": True, "bytes": size or block.get("bytes", 0)}
    if (size := len(jsontext.encode(message))) > MAX_MESSAGE_BYTES:
        marks = message["__openclaw"] | {"truncated": True, "reason": "oversized"}
        start = _blocks(_text_of(entry)[: min(max_chars, MAX_TEXT_CHARS)] + "…")
        message = {"role": message["role"], "content": start, "__openclaw": marks}
        size = len(jsontext.encode(message))
    return message, size


def message_of(entry: Entry, max_chars: int, seq: int | None = None) -> Json:
    """An entry as a message, each text cut at `max_chars`. `seq` is its place in the history."""
    stored_at = epoch_ms(entry.timestamp)
    marks: Json = {"id": entry.id, "recordTimestampMs": stored_at, "seq": seq}
    if entry.type == "compaction":
        message: Json = {"role": "system", "content": _blocks("Compaction"), "timestamp": stored_at}
        marks["kind"] = "compaction"
    elif entry.message is None:
        content = msgspec.to_builtins(UserMessage(entry.content or "").blocks)
        message = {"role": "custom", "customType": entry.custom_type, "content": list(content)}
        message["timestamp"] = stored_at
    else:
        message = _stored(entry)
    marks |= {"runId": entry.run_id, "replaces": entry.replaces}
    if isinstance(entry.message, UserMessage):
        marks["idempotencyKey"] = entry.message.idempotency_key
    for holder, name in _texts_in(message):
        if isinstance(entry.message, AssistantMessage):
            holder[name] = deliverable(holder[name])
        if len(holder[name]) > max_chars:
            holder[name], marks["truncated"] = holder[name][:max_chars] + "…", True
    message["__openclaw"] = {name: mark for name, mark in marks.items() if mark is not None}
    return message


def preview_of(entry: Entry, max_chars: int) -> Json | None:
    """An entry's role and its text on one line; `None` if it has no text."""
    text = _text_of(entry)
    match entry.message:
        case AssistantMessage(tool_calls=calls) if calls and not text.strip():
            role, text = "tool", f"call {', '.join(call.name for call in calls)}"
        case AssistantMessage():
            role = "assistant"
        case ToolResultMessage():
            role = "tool"
        case UserMessage():
            role = "user"
        case None:
            role = "system"
    line = one_line(text, max_chars)
    return {"role": role, "text": line} if line else None


def one_line(text: str, max_chars: int) -> str:
    line = " ".join(text.split(maxsplit=max_chars)[:max_chars])
    return line if len(line) <= max_chars else line[: max_chars - 1] + "…"


def _text_of(entry: Entry) -> str:
    if isinstance(entry.message, AssistantMessage):
        return deliverable(entry.message.text)
    return (entry.message or UserMessage(entry.content or "")).text


def _stored(entry: Entry) -> Json:
    try:
        message: Json = jsontext.decode(entry.line, _OBJECT)["message"]
    except msgspec.DecodeError:  # A field that we do not know holds what Python cannot.
        message = jsontext.decode(jsontext.encode(entry.message), _OBJECT)
    return message


def _blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _blocks_in(message: Json) -> list[Json]:
    content = message.get("content")
    return [each for each in content if isinstance(each, dict)] if isinstance(content, list) else []


def _texts_in(message: Json) -> Iterator[tuple[Json, str]]:
    if isinstance(message.get("content"), str):
        yield message, "content"
    for block in _blocks_in(message):
        for name in ("text", "thinking"):
            if isinstance(block.get(name), str):
                yield block, name
