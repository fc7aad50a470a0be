"""OpenAI's chat completions, and the many servers that imitate it."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.models.dialects.dialect import (
    BLANK,
    Dialect,
    Json,
    function_tools,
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
    ToolResultMessage,
    Usage,
    UserMessage,
)

# Each family takes a different set, and `low` to `high` are in all of them.
_EFFORTS = {
    "none": "none",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "xhigh",
    "max": "xhigh",
}
_ENDINGS: dict[str, Ending] = {
    "length": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "filtered",
}
_REASONING_FIELD = "reasoning_content"
_PICTURES_MARK = b',{"role":"user","content":[{"type":"text","text":"Images from the tool:"}'


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    """From a server that does not stream."""
    finish_reason: str | None = None


class _Cache(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cache | None = None


class _Chunk(msgspec.Struct, gc=False):
    id: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)


class OpenAICompletions(Dialect):
    def routes(self) -> tuple[Route, Route]:
        base = self.endpoint.path
        return (
            self.route("POST", f"{base}/chat/completions", self.bearer()),
            self.route("GET", f"{base}/models", self.bearer()),
        )

    def body(self, request: ModelRequest) -> bytes:
        compat = self.settings.compat
        fields = {
            "model": self.settings.id,
            "stream": True,
            "stream_options": {"include_usage": True}
            if compat.supports_usage_in_streaming is not False
            else None,
            compat.max_tokens_field or self._usual_budget_field(): request.max_output_tokens,
            "reasoning_effort": _EFFORTS.get(request.thinking_level or ""),
            "tools": function_tools(request),
        }
        messages = _with_pictures_after_results(request.messages, self.encoded(request.messages))
        if request.system:
            messages.insert(0, jsontext.encode({"role": "system", "content": request.system}))
        return with_messages(fields, messages)

    def encode(self, message: Message) -> bytes:
        pictures = [block for block in message.blocks if isinstance(block, Image)]
        match message:
            case UserMessage():
                content = _parts(message.blocks) if pictures else message.text or BLANK
                return jsontext.encode({"role": "user", "content": content})
            case AssistantMessage():
                return jsontext.encode(_assistant(message))
            case ToolResultMessage():
                call_id = portable_call_id(message.tool_call_id)
                result = {"role": "tool", "tool_call_id": call_id, "content": message.text or BLANK}
                if pictures:  # A tool's message can hold only text.
                    parts = jsontext.encode(_parts(pictures))[1:]
                    return b"%b%b,%b}" % (jsontext.encode(result), _PICTURES_MARK, parts)
                return jsontext.encode(result)

    def read(self, event: bytes, reply: Reply) -> None:
        if event == b"[DONE]":
            reply.close()
            return
        chunk = jsontext.decode(event, _CHUNK)
        if chunk.error or (chunk.message and chunk.choices is None):
            raise ErrorEvent
        if chunk.usage:
            reply.usage = _usage(chunk.usage)
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if delta.reasoning_content or delta.reasoning:
                thinking = reply.part("thinking", "thinking")
                thinking.pieces.append(delta.reasoning_content or delta.reasoning or "")
                thinking.signature = _REASONING_FIELD if delta.reasoning_content else ""
            if text := delta.content or delta.refusal:
                if not isinstance(text, str):  # Mistral's reasoning models send blocks.
                    text = "".join(str(block.get("text") or "") for block in text)
                reply.say("text", text)
            for position, call in enumerate(delta.tool_calls or ()):
                _read_call(call, position, reply)
        if choice.finish_reason:
            if "error" in choice.finish_reason:  # Also `network_error` and the like.
                raise ErrorEvent(f"it stopped with {choice.finish_reason}")
            reply.id = chunk.id
            reply.ending = _ENDINGS.get(choice.finish_reason, "stop")

    def _usual_budget_field(self) -> str:
        """OpenAI's reasoning models refuse the old name, and other servers ignore the new one."""
        is_openai = self.endpoint.host == "api.openai.com" or (
            self.endpoint.provider != "openrouter" and re.match(r"gpt-[5-9]|o\d", self.settings.id)
        )
        return "max_completion_tokens" if is_openai else "max_tokens"


def _parts(blocks: Sequence[Block]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, Text) and block.text:
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, Image):
            url = f"data:{block.mime_type};base64,{block.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def _assistant(message: AssistantMessage) -> Json:
    if not message.tool_calls:
        return {"role": "assistant", "content": message.text or BLANK}
    calls = [
        {
            "id": portable_call_id(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": jsontext.encode(call.arguments).decode()},
        }
        for call in message.tool_calls
    ]
    encoded = {"role": "assistant", "content": message.text or None, "tool_calls": calls}
    for block in message.blocks:  # DeepSeek and Kimi refuse a call without the reasoning behind it.
        if isinstance(block, Thinking) and block.thinking_signature == _REASONING_FIELD:
            encoded[_REASONING_FIELD] = block.thinking
    return encoded


def _with_pictures_after_results(messages: Sequence[Message], encoded: list[bytes]) -> list[bytes]:
    """Nothing may stand between the results of one message's calls."""
    for at in range(len(messages) - 1):
        if type(messages[at]) is type(messages[at + 1]) is ToolResultMessage:
            result, mark, pictures = encoded[at].partition(_PICTURES_MARK)
            if mark:
                encoded[at] = result
                following, own_mark, own = encoded[at + 1].partition(_PICTURES_MARK)
                encoded[at + 1] = following + mark + pictures + own_mark + own
    return encoded


def _read_call(call: _CallDelta, position: int, reply: Reply) -> None:
    key = position if call.index is None else call.index
    function = call.function or _Function()
    part = reply.part(key, "call")
    if function.name and part.name and call.id and call.id != part.call_id:
        # Some servers give every call the same index. The earlier one keeps its place.
        reply.parts = {object() if k == key else k: kept for k, kept in reply.parts.items()}
        part = reply.part(key, "call")
    part.call_id = part.call_id or call.id or ""
    part.name = part.name or function.name or ""
    if isinstance(function.arguments, dict):
        part.pieces.append(jsontext.encode(function.arguments).decode())
    elif function.arguments:
        part.pieces.append(function.arguments)


def _usage(usage: _Usage) -> Usage:
    """`prompt_tokens` includes what the cache served, and `Usage.input` does not."""
    prompt, output = usage.prompt_tokens or 0, usage.completion_tokens or 0
    cache = usage.prompt_tokens_details or _Cache()
    read = min(cache.cached_tokens or 0, prompt)
    written = min(cache.cache_write_tokens or 0, prompt - read)
    return Usage(prompt - read - written, output, read, written, prompt + output)
