"""OpenAI's chat completions, and the many servers that imitate it."""

from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.models.dialects.dialect import (
    BLANK,
    CacheCounts,
    Dialect,
    Json,
    data_url,
    narrowed,
    usage_with_cache,
)
from turnkeeper.models.history import portable_name
from turnkeeper.models.model import ModelRequest, StopReason
from turnkeeper.models.reply import ErrorEvent, Part, Reply
from turnkeeper.models.transport.exchange import Route
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Image,
    Message,
    Text,
    Thinking,
    ToolResultMessage,
    Usage,
)

_ENDINGS: dict[str, StopReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refused",
    "content_filter": "filtered",
    "blocklist": "filtered",
    "prohibited_content": "filtered",
    "recitation": "filtered",
    "safety": "filtered",
    "sensitive": "filtered",
    "spii": "filtered",
    "abort": "interrupted",
    "aborted": "interrupted",
    "cancelled": "interrupted",
    "function_call_filter": "interrupted",
    "insufficient_system_resource": "interrupted",
    "malformed_function_call": "interrupted",
    "timeout": "interrupted",
}
_THINKING_FORMATS: dict[str, Callable[[bool, str | None], Json]] = {
    "openai": lambda on, effort: {"reasoning_effort": effort},
    "openrouter": lambda on, effort: {
        "reasoning": {"effort": effort} if effort else {"enabled": on}
    },
    "deepseek": lambda on, effort: {
        "thinking": {"type": "enabled" if on else "disabled"},
        "reasoning_effort": effort if on else None,
    },
    "zai": lambda on, effort: {"thinking": {"type": "enabled" if on else "disabled"}},
    "together": lambda on, effort: {"reasoning": {"enabled": on}},
    "qwen": lambda on, effort: {"enable_thinking": on},
    "qwen-chat-template": lambda on, effort: {"chat_template_kwargs": {"enable_thinking": on}},
}
"""By `Compat.thinking_format`: the fields that turn thinking on or off, and name its effort."""
_REASONING_FIELD = "reasoning_content"
"""As a signature, it says that the thinking goes back in this field."""


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _Google(msgspec.Struct, gc=False):
    thought_signature: str | None = None


class _Extra(msgspec.Struct, gc=False):
    google: _Google | None = None


class _CallDelta(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: _Extra | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: CacheCounts | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cached_tokens: int | None = None  # Moonshot


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    """From a server that does not stream."""
    finish_reason: str | None = None
    usage: _Usage | None = None  # Moonshot


class _Groq(msgspec.Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    id: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None
    x_groq: _Groq | None = None


_CHUNK = msgspec.json.Decoder(_Chunk, strict=False)
_TextChoices = GenericAlias(tuple, narrowed(_Choice, delta=narrowed(_Delta, content=str)))


class OpenAICompletions(Dialect):
    """The API `openai-completions`."""

    text_event = msgspec.json.Decoder(narrowed(_Chunk, "id", choices=_TextChoices))

    def routes(self) -> tuple[Route, Route]:
        base = self.endpoint.path
        return self.route("POST", f"{base}/chat/completions"), self.route("GET", f"{base}/models")

    def fields(self, request: ModelRequest, parts: Sequence[bytes]) -> Json:
        rules, level, choice = self.rules, request.thinking_level, request.tool_choice
        fields: Json = {
            "model": self.model_id,
            "stream": True,
            "stream_options": {"include_usage": True}
            if rules.supports_usage_in_streaming
            else None,
            rules.max_tokens_field: request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": self.top_p(request),
            "tool_choice": choice
            if choice in (None, "none", "required")
            else {"type": "function", "function": {"name": portable_name(choice or "")}},
            "provider": self.params.provider,
            **self.cache_key_fields(request),
        }
        if level:
            spell = _THINKING_FORMATS.get(rules.thinking_format, _THINKING_FORMATS["openai"])
            fields |= spell(rules.is_thinking(level), rules.effort(level))
        if arguments := self.params.chat_template_kwargs:
            fields["chat_template_kwargs"] = arguments | fields.get("chat_template_kwargs", {})
        if request.output_schema is not None:
            schema = self.schema_format(request.output_schema)
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def encode(self, message: Message) -> bytes:
        encoded: Json
        if isinstance(message, AssistantMessage):
            encoded = self._assistant(message)
        elif isinstance(message, ToolResultMessage):
            text = message.text or BLANK
            encoded = {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}
            if self.rules.requires_tool_result_name:
                encoded["name"] = message.tool_name
        else:
            content = self._parts(message.blocks) if message.has_media else message.text or BLANK
            encoded = {"role": "user", "content": content}
        if self.rules.strict_message_keys:
            role = "user" if encoded["role"] == "tool" else encoded["role"]
            encoded = {"role": role, "content": encoded["content"] or BLANK}
        return jsontext.encode(encoded)

    def messages(self, request: ModelRequest, parts: list[bytes]) -> list[bytes]:
        mark = self.cache_mark()
        if mark and parts and not isinstance(request.messages[-1], AssistantMessage):
            parts[-1] = _marked(msgspec.json.decode(parts[-1]), mark)
        if request.system:
            role = "developer" if self.rules.supports_developer_role else "system"
            lead = {"role": role, "content": request.system}
            parts.insert(0, _marked(lead, mark) if mark else jsontext.encode(lead))
        return parts

    def read(self, event: bytes, reply: Reply) -> None:
        if event == b"[DONE]":
            reply.close()
            return
        chunk = jsontext.decode(event, _CHUNK)
        if chunk.error or (chunk.message and chunk.choices is None):
            raise ErrorEvent
        groq = chunk.x_groq
        if groq and groq.error:
            raise ErrorEvent(f"it stopped early: {groq.error}")
        if usage := chunk.usage or (groq and groq.usage):
            reply.usage = _usage(usage)
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            _read_delta(delta, reply)
        if choice.finish_reason:
            if "error" in choice.finish_reason:  # Also `network_error` and the like.
                raise ErrorEvent(f"it stopped with {choice.finish_reason}")
            if choice.usage:
                reply.usage = _usage(choice.usage)
            reply.id = chunk.id
            # Gemini adds its own reason after a colon.
            reply.ending = _ENDINGS.get(choice.finish_reason.lower().partition(":")[0], "stop")

    def say(self, events: list[Any], reply: Reply) -> None:
        if text := "".join([event.choices[0].delta.content for event in events]):
            reply.say("text", text)

    def _parts(self, blocks: Sequence[Block]) -> list[Json]:
        parts: list[Json] = []
        for block in blocks:
            match block:
                case Text() if block.text:
                    parts.append({"type": "text", "text": block.text})
                case Document() if self.rules.pdf_part == "file":
                    file = {"filename": block.name or "document.pdf", "file_data": data_url(block)}
                    parts.append({"type": "file", "file": file})
                case Document() if self.rules.pdf_part == "document_url":
                    parts.append({"type": "document_url", "document_url": data_url(block)})
                case Image() | Document():
                    parts.append({"type": "image_url", "image_url": {"url": data_url(block)}})
        return parts

    def _assistant(self, message: AssistantMessage) -> Json:
        rules = self.rules
        encoded: Json = {"role": "assistant", "content": message.text or BLANK}
        if message.tool_calls:
            encoded["content"] = message.text or ("" if rules.requires_string_content else None)
            calls: list[Json] = []
            encoded["tool_calls"] = calls
            for call in message.tool_calls:
                function = {
                    "name": call.name,
                    "arguments": jsontext.encode(call.arguments).decode(),
                }
                sent: Json = {"id": call.id, "type": "function", "function": function}
                signature = call.thought_signature or (None if calls else rules.stand_in_signature)
                if signature and not signature.startswith("{"):  # OpenClaw keeps JSON here too.
                    sent["extra_content"] = {"google": {"thought_signature": signature}}
                calls.append(sent)
        is_required = rules.requires_reasoning_content_on_assistant_messages
        if is_required:
            encoded[_REASONING_FIELD] = " "
        for block in message.blocks:
            if not isinstance(block, Thinking):
                continue
            signature = block.thinking_signature or ""
            if signature.startswith("["):
                encoded["reasoning_details"] = msgspec.json.decode(signature)
            elif signature == _REASONING_FIELD and (is_required or message.tool_calls):
                encoded[_REASONING_FIELD] = block.thinking or " "
        return encoded


def _marked(message: Json, mark: Json) -> bytes:
    """A message with a cache mark on its last text."""
    content = message["content"]
    parts: list[Json] = [{"type": "text", "text": content}] if isinstance(content, str) else content
    last = next((part for part in reversed(parts) if part["type"] == "text"), parts[-1])
    last["cache_control"] = mark
    return jsontext.encode(message | {"content": parts})


def _read_delta(delta: _Delta, reply: Reply) -> None:
    if delta.reasoning_content or delta.reasoning:
        thinking = reply.part("thinking", "thinking")
        thinking.pieces.append(delta.reasoning_content or delta.reasoning or "")
        thinking.signature = _REASONING_FIELD if delta.reasoning_content else ""
    if delta.reasoning_details:
        for detail in delta.reasoning_details:
            _add_detail(reply.part("thinking", "thinking").details, detail)
    if isinstance(delta.content, list):  # Mistral's reasoning models send blocks.
        for block in delta.content:
            if isinstance(thoughts := block.get("thinking"), list):
                pieces = [
                    str(each.get("text") or "") for each in thoughts if isinstance(each, dict)
                ]
                reply.part("thinking", "thinking").pieces += pieces
            elif block.get("text"):
                reply.say("text", str(block["text"]))
    elif delta.content:
        reply.say("text", delta.content)
    if delta.refusal:
        reply.say("text", delta.refusal)
        reply.is_refusal = True
    if delta.tool_calls:
        for position, call in enumerate(delta.tool_calls):
            _read_call(call, position, reply)


def _add_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter streams one detail's text in pieces of the same type and index."""
    last = details[-1] if details else {}
    is_same = last and all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if not is_same or "data" in piece:  # An encrypted one comes whole.
        details.append(piece)
        return
    for key, value in piece.items():
        if key in ("text", "summary"):
            last[key] = f"{last.get(key) or ''}{value or ''}"
        elif value:
            last[key] = value


def _read_call(call: _CallDelta, position: int, reply: Reply) -> None:
    key = position if call.index is None else call.index
    function = call.function or _Function()
    part = reply.part(key, "call")
    if function.name and part.name and _is_another_call(call, function, part):
        # Some servers give every call the same index. The earlier one keeps its place.
        reply.parts = {object() if k == key else k: kept for k, kept in reply.parts.items()}
        part = reply.part(key, "call")
    part.call_id = part.call_id or call.id or ""
    part.name = part.name or function.name or ""
    if call.extra_content and call.extra_content.google:
        part.signature = call.extra_content.google.thought_signature or part.signature
    if isinstance(function.arguments, dict):
        part.pieces.append(jsontext.encode(function.arguments).decode())
    elif function.arguments:
        part.pieces.append(function.arguments)


def _is_another_call(call: _CallDelta, function: _Function, earlier: Part) -> bool:
    if call.id:
        return call.id != earlier.call_id
    try:  # With no id to go by, new arguments after whole ones start a new call.
        msgspec.json.decode("".join(earlier.pieces))
    except msgspec.DecodeError:
        return False
    return bool(function.arguments)


def _usage(usage: _Usage) -> Usage:
    prompt, cache = usage.prompt_tokens or 0, usage.prompt_tokens_details or CacheCounts()
    # Gemini and xAI count thinking only in the total.
    output = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt if prompt else 0)
    read = cache.cached_tokens or usage.prompt_cache_hit_tokens or usage.cached_tokens
    return usage_with_cache(prompt, output, read, cache.cache_write_tokens)
