"""Anthropic's messages."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.models.dialects.dialect import (
    BLANK,
    Dialect,
    Json,
    portable_call_id,
    with_messages,
)
from turnkeeper.models.model import ModelRequest
from turnkeeper.models.reply import Ending, ErrorEvent, Reply
from turnkeeper.models.transport.exchange import Route
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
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

_BREAKPOINT = b',"cache_control":{"type":"ephemeral"}}'
_REDACTED = "redacted:"
"""Starts the stored signature of a thinking block that came encrypted."""
_MIN_THINKING_TOKENS = 1024
_THINKING_TOKENS = {"minimal": 1024, "low": 2048, "medium": 8192, "adaptive": 8192}
_MAX_THINKING_TOKENS = 16_384
_THINKS_ADAPTIVELY = re.compile(r"claude-[a-z]+-(4[-.][6-9]|[5-9])\b")
_ENDINGS: dict[str, Ending] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "filtered",
}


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


class AnthropicMessages(Dialect):
    def routes(self) -> tuple[Route, Route]:
        base = self.endpoint.path.removesuffix("/v1")
        headers = {"x-api-key": self.endpoint.api_key, "anthropic-version": "2023-06-01"}
        return (
            self.route("POST", f"{base}/v1/messages", headers),
            self.route("GET", f"{base}/v1/models", headers),
        )

    def body(self, request: ModelRequest) -> bytes:
        contents = self.encoded([*_with_unique_call_ids(request.messages)])
        budget = request.max_output_tokens or DEFAULT_OUTPUT_TOKENS
        system = [{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}]
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        fields = {
            "model": self.settings.id,
            "stream": True,
            "max_tokens": budget,
            **self._thinking(request, contents, budget),
            "tools": tools or None,
            "system": system if request.system.strip() else None,
        }
        if contents and not isinstance(request.messages[-1], AssistantMessage):
            contents[-1] = contents[-1][:-1] + _BREAKPOINT
        roles = [b"assistant" if type(m) is AssistantMessage else b"user" for m in request.messages]
        turns = [
            b'{"role":"%b","content":[%b]}' % (role, b",".join([content for _, content in run]))
            for role, run in groupby(zip(roles, contents, strict=True), key=lambda pair: pair[0])
        ]
        return with_messages(fields, turns)

    def encode(self, message: Message) -> bytes:
        """Only the blocks, because neighbours of one role share a turn."""
        blocks = list(_blocks(message.blocks))
        if all("thinking" in block["type"] for block in blocks):
            blocks = [{"type": "text", "text": BLANK}]
        if isinstance(message, ToolResultMessage):
            result = {"type": "tool_result", "tool_use_id": portable_call_id(message.tool_call_id)}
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

    def _thinking(self, request: ModelRequest, contents: list[bytes], budget: int) -> Json:
        level = request.thinking_level
        if level is None or level in ("off", "none"):
            return {}
        if _THINKS_ADAPTIVELY.search(self.settings.id):
            effort = {"minimal": "low", "adaptive": None}.get(level, level)
            return {
                "thinking": {"type": "adaptive"},
                "output_config": effort and {"effort": effort},
            }
        tokens = min(_THINKING_TOKENS.get(level, _MAX_THINKING_TOKENS), budget * 3 // 4)
        if tokens < _MIN_THINKING_TOKENS or _began_without_thinking(request.messages, contents):
            return {}
        return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def _with_unique_call_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Call ids must be unique here, and some servers give the same ones in every turn."""
    calls: Counter[str] = Counter()
    results: Counter[str] = Counter()

    def unique(call_id: str, uses: Counter[str]) -> str:
        uses[call_id] += 1
        return call_id if uses[call_id] == 1 else f"{call_id}_again{uses[call_id]}"

    for message in messages:
        sent = message
        if type(message) is ToolResultMessage:
            sent = replace(message, tool_call_id=unique(message.tool_call_id, results))
        elif type(message) is AssistantMessage and message.tool_calls:
            blocks = [
                replace(block, id=unique(block.id, calls)) if type(block) is ToolCall else block
                for block in message.blocks
            ]
            sent = replace(message, content=tuple(blocks))
        yield message if sent == message else sent  # The original has its encoding.


def _began_without_thinking(messages: Sequence[Message], contents: list[bytes]) -> bool:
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
            case Thinking(thinking_signature=str(signature)) if signature.startswith(_REDACTED):
                yield {"type": "redacted_thinking", "data": signature.removeprefix(_REDACTED)}
            case Thinking(thinking_signature=signature) if signature:
                yield {"type": "thinking", "thinking": block.thinking, "signature": signature}
            case ToolCall():
                call_id = portable_call_id(block.id)
                yield {
                    "type": "tool_use",
                    "id": call_id,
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
