"""What the request loop needs of an API, and what all three APIs share."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.config.schema import ModelConfig
from turnkeeper.models.framing import Lines, ServerSentEvents
from turnkeeper.models.model import ModelInfo, ModelRequest
from turnkeeper.models.providers import Endpoint
from turnkeeper.models.reply import Reply
from turnkeeper.models.transport.exchange import Route
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Image,
    Message,
    Text,
    Thinking,
)

Json = dict[str, Any]

IMAGE_LEFT_OUT = Text("[An image was left out, because this model cannot take it.]")
BLANK = "(empty)"
"""Stands for a message with no text, which several providers refuse."""

_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class _Listed(msgspec.Struct):
    id: str = ""
    max_model_len: int | None = None  # vLLM, SGLang
    meta: Json | None = None  # llama-server


class _Listing(msgspec.Struct):
    data: list[_Listed]


class _Sent(msgspec.Struct):
    edition: int
    others: list[Message]
    """Without the first, which holds this: a cycle would outlive its session."""
    parts: list[bytes]


class Dialect(ABC):
    framing: ClassVar[type[Lines]] = ServerSentEvents
    chat_route: Route
    window_route: Route
    """Where a self-hosted server tells its context window."""

    def __init__(self, info: ModelInfo, settings: ModelConfig, endpoint: Endpoint) -> None:
        self.settings = settings
        self.endpoint = endpoint
        self._info = info
        self._cache_key = f"{info.api} {info.ref} {info.supports_images}"
        self._request_key, self._edition = f"{self._cache_key} request", 0
        self.chat_route, self.window_route = self.routes()

    @abstractmethod
    def routes(self) -> tuple[Route, Route]: ...

    @abstractmethod
    def body(self, request: ModelRequest) -> bytes:
        """The messages come last, so that a session's requests share their bytes up to there."""

    @abstractmethod
    def encode(self, message: Message) -> bytes:
        """Zero or more JSON values, joined by commas."""

    @abstractmethod
    def read(self, event: bytes, reply: Reply) -> None:
        """Add one event to `reply`. Raises `ErrorEvent` or `msgspec.DecodeError`."""

    def read_window(self, body: bytes) -> int | None:
        """Raises `msgspec.DecodeError`."""
        models = msgspec.json.decode(body, type=_Listing).data
        for model in models:
            if model.id == self._info.id or len(models) == 1:  # llama-server answers to any name.
                window = model.max_model_len or (model.meta or {}).get("n_ctx")
                return window if isinstance(window, int) and window > 0 else None
        return None

    def encoded(self, messages: Sequence[Message]) -> list[bytes]:
        """Each message's bytes, made once and then kept with it.

        The first also keeps the whole of the last request, which the next one usually extends.
        """
        if not messages:
            return []
        key, memo, others = self._cache_key, vars(messages[0]), [*messages[1:]]
        last: _Sent | None = memo.get(self._request_key)
        parts: list[bytes] = []
        if last and last.edition == self._edition and others[: len(last.others)] == last.others:
            parts += last.parts
        parts += [vars(new).get(key) or self._keep(new, new) for new in messages[len(parts) :]]
        memo[self._request_key] = _Sent(self._edition, others, parts)
        return [*parts]

    def substitute(self, message: Message, sent_as: Message) -> None:
        """From now on, send `sent_as` to this model in place of `message`."""
        self._keep(message, sent_as)
        self._edition += 1

    def _keep(self, message: Message, sent_as: Message) -> bytes:
        data = self.encode(self._acceptable(sent_as))
        vars(message)[self._cache_key] = data
        return data

    def route(self, method: str, path: str, headers: dict[str, str | None]) -> Route:
        usual = {
            "user-agent": "turnkeeper",
            "content-type": "application/json",
            "accept-encoding": "identity",
        }
        sent = {**usual, **headers, **self.endpoint.headers}
        target = f"{path}?{self.endpoint.query}" if self.endpoint.query else path
        return Route(
            method,
            quote(target, safe="%/?&=:@+,;"),
            tuple((name, value) for name, value in sent.items() if value),
        )

    def bearer(self) -> dict[str, str | None]:
        return {"authorization": self.endpoint.api_key and f"Bearer {self.endpoint.api_key}"}

    def _acceptable(self, message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        info = self._info
        is_own = isinstance(message, AssistantMessage) and (
            (message.api, message.provider, message.model) == (info.api, info.provider, info.id)
            and not message.failed
        )
        blocks: list[Block] = [
            IMAGE_LEFT_OUT if isinstance(block, Image) and not info.supports_images else block
            for block in message.content
            if is_own or not isinstance(block, Thinking)  # Only its author can check a signature.
        ]
        return replace(message, content=tuple(blocks))


def with_messages(fields: Json, messages: Sequence[bytes]) -> bytes:
    """A request's body. Fields that are `None` are left out."""
    head = jsontext.encode({name: value for name, value in fields.items() if value is not None})
    return b'%b,"messages":[%b]}' % (head[:-1], b",".join(messages))


def function_tools(request: ModelRequest) -> list[Json] | None:
    """Tools as OpenAI and Ollama both spell them."""
    return [{"type": "function", "function": tool} for tool in request.tools] or None


def portable_call_id(call_id: str) -> str:
    """An id that every API accepts, whichever one issued it."""
    if _PORTABLE_CALL_ID.fullmatch(call_id):
        return call_id
    return "call_" + hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:24]
