"""OpenAI's Responses API, with nothing stored at the provider.

A reasoning item is stored whole, as its thinking's signature. The server accepts it back only with
the item that followed it, and knows that item by its id. But an id without the reasoning before it
is refused too, so ids are sent only after reasoning.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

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

_MIN_OUTPUT_TOKENS = 16
_INCOMPLETE: dict[str, StopReason] = {"max_output_tokens": "length", "content_filter": "filtered"}


class _Content(msgspec.Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str = ""
    id: str | None = None
    phase: str | None = None
    content: list[_Content] | None = None
    summary: list[_Content] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class _Usage(msgspec.Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: CacheCounts | None = None


class _Event(msgspec.Struct):
    """An event. Its `response`, or the answer of a server that does not stream, reads alike."""

    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: "_Event | None" = None
    id: str | None = None
    status: str | None = None
    output: list[_Item] | None = None
    incomplete_details: Json | None = None
    usage: _Usage | None = None
    error: Any = None


class _TextState(msgspec.Struct, omit_defaults=True):
    """The signature of a text block, in the form that OpenClaw stores too."""

    v: int
    id: str | None = None
    phase: str | None = None


_EVENT = msgspec.json.Decoder(_Event, strict=False)
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.done"}
_OPEN_TEXT = "open text"
"""The key of the part for a message that is still being streamed."""


class OpenAIResponses(Dialect):
    """The API `openai-responses`."""

    text_event = msgspec.json.Decoder(
        narrowed(_Event, type=Literal["response.output_text.delta"], delta=str)
    )
    messages_field = "input"

    def routes(self) -> tuple[Route, Route]:
        base = self.endpoint.path
        return self.route("POST", f"{base}/responses"), self.route("GET", f"{base}/models")

    def fields(self, request: ModelRequest, parts: Sequence[bytes]) -> Json:
        rules, budget, choice = self.rules, request.max_output_tokens, request.tool_choice
        effort = rules.effort(request.thinking_level)
        is_encrypted = rules.reasoning and rules.asks_for_encrypted_reasoning
        fields = {
            "model": self.model_id,
            "stream": True,
            "store": False if rules.supports_store else None,
            "include": ["reasoning.encrypted_content"] if is_encrypted else None,
            "max_output_tokens": budget and max(budget, _MIN_OUTPUT_TOKENS),
            "reasoning": effort and {"effort": effort},
            "temperature": request.temperature,
            "top_p": self.top_p(request),
            "tool_choice": choice
            if choice in (None, "none", "required")
            else {"type": "function", "name": portable_name(choice or "")},
            **self.cache_key_fields(request),
        }
        if request.output_schema is not None:
            schema = self.schema_format(request.output_schema)
            fields["text"] = {"format": {"type": "json_schema", **schema}}
            if rules.schema_is_a_grammar and self.endpoint.is_local:
                # llama-server ignores `text.format`, and obeys this.
                fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields

    def tool(self, name: str, description: str, schema: Json) -> Json:
        tool = {"type": "function", "name": name, "description": description, "parameters": schema}
        # Strict is the default, and would make every optional parameter required.
        return {**tool, "strict": False} if self.rules.supports_strict_mode else tool

    def encode(self, message: Message) -> bytes:
        if isinstance(message, AssistantMessage):
            items = list(_output_items(message.blocks)) or [_said(BLANK, None, None)]
            return jsontext.encode(items)[1:-1]
        content = _parts(message.blocks) if message.has_media else message.text or BLANK
        if isinstance(message, ToolResultMessage):
            output = {"call_id": message.tool_call_id, "output": content}
            return jsontext.encode({"type": "function_call_output", **output})
        return jsontext.encode({"type": "message", "role": "user", "content": content})

    def messages(self, request: ModelRequest, parts: list[bytes]) -> list[bytes]:
        if request.system:  # Not as `instructions`, which some models never cache.
            role = "developer" if self.rules.supports_developer_role else "system"
            lead = {"type": "message", "role": role, "content": request.system}
            parts.insert(0, jsontext.encode(lead))
        return parts

    def read(self, event: bytes, reply: Reply) -> None:
        if event == b"[DONE]":
            return
        read = jsontext.decode(event, _EVENT)
        if read.type == "response.output_text.delta":
            reply.say(_OPEN_TEXT, str(read.delta or ""))
        elif read.type == "response.refusal.delta":
            reply.say(_OPEN_TEXT, str(read.delta or ""))
            reply.is_refusal = True
        elif read.type == "response.output_item.done" and read.item:
            _read_item(read.item, reply)  # Until it is done, an item may be partial.
        elif read.type == "error" or read.error:
            raise ErrorEvent
        elif read.type in _ENDS and read.response:
            _read_end(read.response, read.type.removeprefix("response."), reply)
        elif not read.type and read.output is not None:
            _read_end(read, "completed", reply)

    def say(self, events: list[Any], reply: Reply) -> None:
        reply.say(_OPEN_TEXT, "".join([event.delta for event in events]))

    def hides_cut(self, usage: Usage, request: ModelRequest) -> bool:
        """llama-server ends a reply at its limit as it ends a whole one."""
        budget = request.max_output_tokens
        return bool(budget and usage.output >= max(budget, _MIN_OUTPUT_TOKENS))


def _parts(blocks: Sequence[Block]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks:
        match block:
            case Text() if block.text:
                parts.append({"type": "input_text", "text": block.text})
            case Image():
                parts.append(
                    {"type": "input_image", "image_url": data_url(block), "detail": "auto"}
                )
            case Document():
                name = block.name or "document.pdf"
                parts.append({"type": "input_file", "filename": name, "file_data": data_url(block)})
    return parts


def _output_items(blocks: Sequence[Block]) -> Iterator[Json]:
    reasoning: list[Json] = []
    has_reasoned = False
    for block in blocks:
        if isinstance(block, Thinking):
            stored = _decoded(block.thinking_signature, Json) or {}
            reasoning += [stored] if stored.get("encrypted_content") else []
            continue
        if isinstance(block, Text) and block.text.strip():
            state = _decoded(block.text_signature, _TextState) or _TextState(1)
            has_reasoned = has_reasoned or bool(reasoning)
            item = _said(block.text, state.id if has_reasoned else None, state.phase)
        elif isinstance(block, ToolCall):
            has_reasoned = has_reasoned or bool(reasoning)
            arguments = jsontext.encode(block.arguments).decode()
            item = {"type": "function_call", "call_id": block.id, "name": block.name}
            item["arguments"] = arguments
            if has_reasoned and block.thought_signature:
                item["id"] = block.thought_signature
        else:
            continue
        yield from reasoning
        yield item
        reasoning = []


def _said(text: str, item_id: str | None, phase: str | None) -> Json:
    item: Json = {"type": "message", "role": "assistant", "content": text}
    if item_id:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item |= {"id": item_id, "status": "completed", "content": content}
    return item | {"phase": phase} if phase else item


def _decoded(signature: str | None, shape: Any) -> Any:
    try:
        return msgspec.json.decode(signature, type=shape) if signature else None
    except msgspec.DecodeError:
        return None


def _read_item(item: _Item, reply: Reply) -> None:
    if item.type == "message":
        if _OPEN_TEXT not in reply.parts:
            for content in item.content or ():
                reply.say(_OPEN_TEXT, content.text or content.refusal or "")
                reply.is_refusal |= bool(content.refusal)
        if part := reply.parts.pop(_OPEN_TEXT, None):
            part.signature = jsontext.encode(_TextState(1, item.id, item.phase)).decode()
            reply.parts[object()] = part
    elif item.type == "reasoning":
        part = reply.part(object(), "thinking")
        summary = [content.text or "" for content in item.summary or ()]
        part.pieces.append("\n\n".join(summary or [c.text or "" for c in item.content or ()]))
        if item.encrypted_content:  # Without it, the server would look for the item in its store.
            stored = {
                "type": "reasoning",
                "id": item.id,
                "summary": [{"type": "summary_text", "text": text} for text in summary],
                "encrypted_content": item.encrypted_content,
            }
            part.signature = jsontext.encode(stored).decode()
    elif item.type == "function_call":
        part = reply.part(object(), "call")
        part.call_id, part.name, part.signature = item.call_id or "", item.name or "", item.id or ""
        part.pieces.append(item.arguments or "")


def _read_end(response: _Event, event_status: str, reply: Reply) -> None:
    status = response.status or event_status
    if response.error or status == "failed":
        error = response.error or {"code": "server_error", "message": "The response failed."}
        raise ErrorEvent(jsontext.encode({"error": error}).decode())
    if not reply.parts:
        for item in response.output or ():
            _read_item(item, reply)
    if usage := response.usage:
        cache = usage.input_tokens_details or CacheCounts()
        counts = (usage.input_tokens or 0, usage.output_tokens or 0)
        reply.usage = usage_with_cache(*counts, cache.cached_tokens, cache.cache_write_tokens)
    if status not in ("completed", "done"):
        reason = (response.incomplete_details or {}).get("reason")
        reply.ending = _INCOMPLETE.get(str(reason), "interrupted")
    reply.id = response.id
    reply.close()
