"""Ollama's own API. Its OpenAI endpoint drops history that does not fit, and says nothing."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.models.dialects.dialect import BLANK, Dialect, Json, narrowed
from turnkeeper.models.framing import Lines
from turnkeeper.models.model import ModelRequest, StopReason
from turnkeeper.models.reply import ErrorEvent, Reply
from turnkeeper.models.transport.exchange import Route
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Image,
    Message,
    Thinking,
    ToolResultMessage,
    Usage,
)

_THINK: dict[str | None, bool | str] = {
    "off": False,
    "adaptive": True,
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}
_ENDINGS: dict[str, StopReason] = {"": "stop", "stop": "stop", "length": "length"}


class _Function(msgspec.Struct):
    name: str = ""
    arguments: Json | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


class _Delta(msgspec.Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Chunk(msgspec.Struct, gc=False):
    message: _Delta | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: object = None


class _Loaded(msgspec.Struct):
    name: str = ""
    context_length: int = 0


class _Running(msgspec.Struct):
    models: list[_Loaded]


_CHUNK = msgspec.json.Decoder(_Chunk)


class OllamaChat(Dialect):
    """The API `ollama`."""

    framing = Lines
    text_event = msgspec.json.Decoder(
        narrowed(_Chunk, message=narrowed(_Delta, content=str), done=Literal[False])
    )

    def routes(self) -> tuple[Route, Route]:
        base = self.endpoint.path.removesuffix("/v1").removesuffix("/api")
        return self.route("POST", f"{base}/api/chat"), self.route("GET", f"{base}/api/ps")

    def fields(self, request: ModelRequest, parts: Sequence[bytes]) -> Json:
        options = {
            "num_ctx": self.settings.context_window,
            "num_predict": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": self.top_p(request),
        }
        think = _THINK.get(request.thinking_level)
        return {
            "model": self.model_id,
            "stream": True,
            "truncate": False,
            "shift": False,  # Nor may a long reply push the history out.
            "think": bool(think) if think and "gpt-oss" not in self.settings.id else think,
            "options": {k: value for k, value in options.items() if value is not None} or None,
            "format": request.output_schema,
        }

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def messages(self, request: ModelRequest, parts: list[bytes]) -> list[bytes]:
        if request.system:
            parts.insert(0, jsontext.encode({"role": "system", "content": request.system}))
        return parts

    def encode(self, message: Message) -> bytes:
        encoded: Json = {"role": "user", "content": message.text or BLANK}
        if isinstance(message, ToolResultMessage):
            encoded |= {
                "role": "tool",
                "tool_name": message.tool_name,
                "tool_call_id": message.tool_call_id,
            }
        elif isinstance(message, AssistantMessage):
            encoded["role"] = "assistant"
            if message.tool_calls:
                encoded["content"] = message.text
                encoded["tool_calls"] = [
                    {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
                    for call in message.tool_calls
                ]
                if thoughts := [b.thinking for b in message.blocks if isinstance(b, Thinking)]:
                    encoded["thinking"] = "".join(thoughts)
        if images := [block.data for block in message.blocks if isinstance(block, Image)]:
            encoded["images"] = images
        return jsontext.encode(encoded)

    def read(self, event: bytes, reply: Reply) -> None:
        chunk = jsontext.decode(event, _CHUNK)
        if chunk.error:
            raise ErrorEvent
        if delta := chunk.message:
            if delta.thinking:
                reply.part("thinking", "thinking").pieces.append(delta.thinking)
            if delta.content:
                reply.say("text", delta.content)
            for call in delta.tool_calls or ():  # Each comes whole.
                part = reply.part(len(reply.parts), "call")
                part.call_id, part.name = call.id, call.function.name
                part.pieces.append(jsontext.encode(call.function.arguments or {}).decode())
        if chunk.done:
            prompt, output = chunk.prompt_eval_count, chunk.eval_count
            reply.usage = Usage(prompt, output, total_tokens=prompt + output)
            reply.ending = _ENDINGS.get(chunk.done_reason, "interrupted")
            reply.close()

    def say(self, events: list[Any], reply: Reply) -> None:
        if text := "".join([event.message.content for event in events]):
            reply.say("text", text)

    def read_window(self, body: bytes) -> int | None:
        """Ollama settles on a window when it loads the model."""
        names = (self.settings.id, f"{self.settings.id}:latest")
        running = msgspec.json.decode(body, type=_Running).models
        return next(
            (model.context_length or None for model in running if model.name in names), None
        )
