"""Anthropic's messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.models.dialects.dialect import BLANK, Dialect, Json, narrowed
from turnkeeper.models.history import portable_name
from turnkeeper.models.model import ModelRequest, StopReason
from turnkeeper.models.reply import ErrorEvent, Reply
from turnkeeper.models.transport.exchange import Route
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
)

DEFAULT_OUTPUT_TOKENS = 8192
"""The API has no default of its own."""

_REDACTED = "redacted:"
"""Starts the stored signature of a thinking block that came encrypted."""
_MIN_THINKING_TOKENS = 1024
_THINKING_TOKENS = {"minimal": 1024, "low": 2048, "medium": 8192, "adaptive": 8192}
_MAX_THINKING_TOKENS = 16_384
_ENDINGS: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refused",
    "sensitive": "filtered",
    "pause_turn": "interrupted",
    "schema_enforcement_failed": "interrupted",
    "server_timeout": "interrupted",
}
_CHOICES = {None: None, "none": {"type": "none"}, "required": {"type": "any"}}


class _Usage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Piece(msgspec.Struct, gc=False):
    """The start of a block, or a delta."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(msgspec.Struct):
    """An event. The `message` of the first, or of a server that does not stream, reads alike."""

    type: str = ""
    index: int = 0
    id: str | None = None
    message: "_Event | str | None" = None
    content: list[_Piece] | None = None
    content_block: _Piece | None = None
    delta: _Piece | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: object = None


_EVENT = msgspec.json.Decoder(_Event)
_TextDelta = narrowed(_Piece, type=Literal["text_delta"], text=str)


class AnthropicMessages(Dialect):
    """The API `anthropic-messages`."""

    text_event = msgspec.json.Decoder(
        narrowed(_Event, type=Literal["content_block_delta"], index=int, delta=_TextDelta)
    )

    def routes(self) -> tuple[Route, Route]:
        base, version = self.endpoint.path.removesuffix("/v1"), "2023-06-01"
        return (
            self.route("POST", f"{base}/v1/messages", "x-api-key", anthropic_version=version),
            self.route("GET", f"{base}/v1/models", "x-api-key", anthropic_version=version),
        )

    def fields(self, request: ModelRequest, parts: Sequence[bytes]) -> Json:
        budget, choice = request.max_output_tokens or DEFAULT_OUTPUT_TOKENS, request.tool_choice
        system: Json = {"type": "text", "text": request.system}
        if mark := self.cache_mark():
            system["cache_control"] = mark
        output: Json = {}
        is_adaptive = self.rules.thinking_format == "adaptive"
        if is_adaptive and (effort := self.rules.effort(request.thinking_level)):
            output["effort"] = effort
        if request.output_schema is not None:
            output["format"] = {"type": "json_schema", "schema": request.output_schema}
        return {
            "model": self.model_id,
            "stream": True,
            "max_tokens": budget,
            "thinking": self._thinking(request, parts, budget),
            "output_config": output or None,
            "temperature": request.temperature,
            "top_p": self.top_p(request) if request.temperature is None else None,  # Never both.
            "tool_choice": _CHOICES[choice]
            if choice in _CHOICES
            else {"type": "tool", "name": portable_name(choice or "")},
            "system": [system] if request.system.strip() else None,
        }

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def messages(self, request: ModelRequest, parts: list[bytes]) -> list[bytes]:
        mark = self.cache_mark()
        if mark and parts and not isinstance(request.messages[-1], AssistantMessage):
            parts[-1] = b'%b,"cache_control":%b}' % (parts[-1][:-1], jsontext.encode(mark))
        roles = [b"assistant" if type(m) is AssistantMessage else b"user" for m in request.messages]
        return [
            b'{"role":"%b","content":[%b]}' % (role, b",".join([content for _, content in run]))
            for role, run in groupby(zip(roles, parts, strict=True), key=lambda pair: pair[0])
        ]

    def encode(self, message: Message) -> bytes:
        """Only the blocks, because neighbours of one role share a turn."""
        blocks = list(_blocks(message.blocks))
        if all("thinking" in block["type"] for block in blocks):
            blocks = [{"type": "text", "text": BLANK}]
        if isinstance(message, ToolResultMessage):
            result = {"type": "tool_result", "tool_use_id": message.tool_call_id}
            blocks = [{**result, "content": blocks, "is_error": message.is_error}]
        return jsontext.encode(blocks)[1:-1]

    def read(self, event: bytes, reply: Reply) -> None:
        read = jsontext.decode(event, _EVENT)
        if read.error or isinstance(read.message, str):
            raise ErrorEvent
        read = read.message or read
        reply.id = read.id or reply.id
        if piece := read.delta or read.content_block:
            _read_piece(piece, read.index, reply)
        for index, block in enumerate(read.content or ()):
            _read_piece(block, index, reply)
        if reason := read.stop_reason or (piece and piece.stop_reason):
            reply.ending = _ENDINGS.get(reason, "stop")
        if read.usage:
            reply.usage = _usage(read.usage, reply.usage)
        if read.type == "message_stop":
            reply.close()

    def say(self, events: list[Any], reply: Reply) -> None:
        for index, of_a_block in groupby(events, attrgetter("index")):
            if text := "".join([event.delta.text for event in of_a_block]):
                reply.say(index, text)

    def _thinking(self, request: ModelRequest, parts: Sequence[bytes], budget: int) -> Json | None:
        level, off = request.thinking_level, self.rules.thinking_off
        if level is None:
            return None
        if level == "off":
            return {"type": off} if off else None
        if self.rules.thinking_format == "adaptive":
            return {"type": "adaptive"}
        tokens = min(_THINKING_TOKENS.get(level, _MAX_THINKING_TOKENS), budget * 3 // 4)
        if tokens < _MIN_THINKING_TOKENS or _began_without_thinking(request.messages, parts):
            return None
        return {"type": "enabled", "budget_tokens": tokens}


def _began_without_thinking(messages: Sequence[Message], contents: Sequence[bytes]) -> bool:
    """Whether a tool loop is under way that thinking cannot be turned on in the middle of."""
    opening = None
    for message, content in zip(reversed(messages), reversed(contents), strict=True):
        if isinstance(message, AssistantMessage):
            opening = content
        elif not isinstance(message, ToolResultMessage):
            break
    return bool(opening and not re.match(rb'{"type": ?"(redacted_)?thinking"', opening))


def _blocks(blocks: Sequence[Block]) -> Iterator[Json]:
    for block in blocks:
        match block:
            case Text() if block.text.strip():
                yield {"type": "text", "text": block.text}
            case Image():
                source = {"type": "base64", "media_type": block.mime_type, "data": block.data}
                yield {"type": "image", "source": source}
            case Document():
                source = {"type": "base64", "media_type": block.mime_type, "data": block.data}
                title = {"title": block.name} if block.name else {}
                yield {"type": "document", "source": source, **title}
            case Thinking(thinking_signature=str(signature)) if signature.startswith(_REDACTED):
                yield {"type": "redacted_thinking", "data": signature.removeprefix(_REDACTED)}
            case Thinking(thinking_signature=signature) if signature:
                yield {"type": "thinking", "thinking": block.thinking, "signature": signature}
            case ToolCall():
                yield {
                    "type": "tool_use",
                    "id": block.id,
                    "name": block.name,
                    "input": block.arguments,
                }


def _read_piece(piece: _Piece, index: int, reply: Reply) -> None:
    match piece.type:
        case "text" | "text_delta" if piece.text:
            reply.say(index, piece.text)
        case "thinking" | "thinking_delta" | "signature_delta":
            part = reply.part(index, "thinking")
            part.pieces.append(piece.thinking or "")
            part.signature += piece.signature or ""
        case "redacted_thinking":
            reply.part(index, "thinking").signature = f"{_REDACTED}{piece.data}"
        case "tool_use":
            part = reply.part(index, "call")
            part.call_id, part.name = piece.id or "", piece.name or ""
            if piece.input:
                part.pieces.append(jsontext.encode(piece.input).decode())
        case "input_json_delta" if index in reply.parts:
            reply.parts[index].pieces.append(piece.partial_json or "")


def _usage(new: _Usage, old: Usage) -> Usage:
    """Counts are cumulative, and a later event may leave some out."""
    counts = (
        new.input_tokens or old.input,
        new.output_tokens or old.output,
        new.cache_read_input_tokens or old.cache_read,
        new.cache_creation_input_tokens or old.cache_write,
    )
    return Usage(*counts, sum(counts))
