"""OpenAI's Chat Completions, as a server reads and writes it. All pure."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError
from turnkeeper.protocol.attachments import Attachment, blocks_of
from turnkeeper.protocol.frames import Failure
from turnkeeper.protocol.messages import Json
from turnkeeper.runs.record import Outcome
from turnkeeper.transcript.messages import AssistantMessage, Message, Text, Usage, UserMessage

_FINISH_REASONS = {"length": "length", "filtered": "content_filter", "refused": "content_filter"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _ImageUrl(msgspec.Struct, frozen=True):
    url: str


class _File(msgspec.Struct, frozen=True):
    file_data: str
    filename: str | None = None


class _Part(msgspec.Struct, frozen=True):
    type: Literal["text", "image_url", "file", "refusal"]
    text: str = ""
    image_url: _ImageUrl | None = None
    file: _File | None = None


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | tuple[_Part, ...] | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, tuple):
            return self.content or ""
        return "\n".join(part.text for part in self.content if part.type == "text")

    @property
    def attachments(self) -> list[Attachment]:
        parts = self.content if isinstance(self.content, tuple) else ()
        images = [inline_file(part.image_url.url) for part in parts if part.image_url]
        return images + [inline_file(p.file.file_data, p.file.filename) for p in parts if p.file]


class _StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class _JsonSchema(msgspec.Struct, frozen=True):
    schema: dict[str, Any] = {}


class _ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class CompletionPost(msgspec.Struct, frozen=True):
    """The body of `POST /v1/chat/completions`. The fields that are not named here are ignored."""

    messages: Annotated[tuple[ChatMessage, ...], msgspec.Meta(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    n: Literal[1] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None
    response_format: _ResponseFormat | None = None
    tool_choice: str | dict[str, Any] | None = None
    function_call: str | dict[str, Any] | None = None

    def check(self) -> None:
        """Raises `InvalidRequestError` for what cannot be served as it was asked."""
        if any(_demands_a_tool(choice) for choice in (self.tool_choice, self.function_call)):
            raise InvalidRequestError(
                "tool_choice demands a call, but the request's own tools are not offered to the "
                'model: the agent runs its tools on the server. Use "auto" or "none".'
            )
        if not self.new_messages:
            raise InvalidRequestError("The last message must be the user's.")

    @property
    def conversation(self) -> list[ChatMessage]:
        """The messages other than instructions."""
        return [each for each in self.messages if each.role not in ("system", "developer")]

    @property
    def new_messages(self) -> list[ChatMessage]:
        """The user's messages since the last reply."""
        return list(takewhile(lambda each: each.role == "user", reversed(self.conversation)))[::-1]

    @property
    def instructions(self) -> str | None:
        texts = [each.text for each in self.messages if each.role in ("system", "developer")]
        return "\n\n".join(filter(None, texts)) or None

    @property
    def output_schema(self) -> Json | None:
        match self.response_format:
            case _ResponseFormat(type="json_schema", json_schema=_JsonSchema(schema=schema)):
                return schema or {"type": "object"}
            case _ResponseFormat(type="json_object" | "json_schema"):
                return {"type": "object"}
        return None

    def earlier_messages(self) -> list[Message]:
        """What was said before `new_messages`. The client's own tool calls are left out."""
        earlier: list[Message] = []
        for each in self.conversation[: -len(self.new_messages)]:
            text = (Text(each.text),) if each.text.strip() else ()
            if each.role == "user" and (blocks := (*text, *blocks_of(each.attachments))):
                earlier.append(UserMessage(blocks))
            elif each.role == "assistant" and text:
                earlier.append(AssistantMessage(text, stop_reason="stop"))
        return earlier


class Answer(msgspec.Struct, frozen=True):
    """Writes the response to one request."""

    id: str
    model: str
    created: int
    """Epoch seconds."""

    def whole(self, outcome: Outcome) -> Json:
        message = {"role": "assistant", "content": outcome.text, "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(outcome)}
        return self._object("chat.completion", [choice]) | {"usage": _usage(outcome.usage)}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._object("chat.completion.chunk", [choice])

    def last_chunks(self, outcome: Outcome, options: _StreamOptions | None) -> list[Json]:
        chunks = [self.chunk({}, _finish_reason(outcome))]
        if options and options.include_usage:
            chunks += [self._object("chat.completion.chunk", []) | {"usage": _usage(outcome.usage)}]
        return chunks

    def _object(self, kind: str, choices: Sequence[Json]) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}


def inline_file(url: str, name: str | None = None) -> Attachment:
    """A file that a request holds. An address is refused: the gateway fetches nothing."""
    if url[:8].lower().startswith(("http:", "https:", "blob:", "file:")):
        raise InvalidRequestError("A file must be sent as a data: URL. No address is fetched.")
    return Attachment(url, file_name=name)


def error_of(failure: Failure, status: int) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    code = (failure.details or {}).get("kind")
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}


def error_body(failure: Failure, status: int) -> tuple[bytes, str]:
    return jsontext.encode(error_of(failure, status)), "application/json"


def _demands_a_tool(choice: str | Json | None) -> bool:
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        return allowed.get("mode") != "auto"
    return choice not in (None, "auto", "none")


def _finish_reason(outcome: Outcome) -> str:
    return _FINISH_REASONS.get(outcome.stop_reason or "", "stop")


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt_tokens + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read},
    }
