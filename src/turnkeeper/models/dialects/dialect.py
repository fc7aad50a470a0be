"""What the request loop needs of an API, and what all the APIs share."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

import msgspec

from turnkeeper import jsontext
from turnkeeper.config.schema import ModelConfig
from turnkeeper.models.downgrade import takes_temperature
from turnkeeper.models.framing import Lines, ServerSentEvents
from turnkeeper.models.history import History, portable_name
from turnkeeper.models.model import ModelInfo, ModelRequest, ToolSpec
from turnkeeper.models.providers import Endpoint
from turnkeeper.models.reply import Reply
from turnkeeper.models.rules import Rules
from turnkeeper.models.schemas import tool_schema
from turnkeeper.models.transport.exchange import Route
from turnkeeper.transcript.messages import Document, Image, Message, Usage

Json = dict[str, Any]

BLANK = "(empty)"
"""Stands for a message with no text, which several providers refuse."""

_MAX_KEPT_TOOLS = 1024


class Body(NamedTuple):
    """An encoded request."""

    data: bytes
    checksum: int | None
    """What the reply's thinking is bound to, for a model that binds it."""


class CacheCounts(msgspec.Struct, gc=False):
    """The details of a prompt's tokens, in both of OpenAI's APIs."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Listed(msgspec.Struct):
    id: str = ""
    max_model_len: int | None = None  # vLLM, SGLang
    meta: Json | None = None  # llama-server


class _Listing(msgspec.Struct):
    data: list[_Listed]


class Dialect(ABC):
    """One API's spelling, for one model under one set of rules."""

    framing: ClassVar[type[Lines]] = ServerSentEvents
    text_event: ClassVar[msgspec.json.Decoder[Any]]
    """Accepts only an event that adds visible text and says nothing else. See `narrowed`."""
    messages_field: ClassVar[str] = "messages"
    chat_route: Route
    window_route: Route
    """Where a self-hosted server tells its context window."""

    def __init__(
        self, info: ModelInfo, settings: ModelConfig, endpoint: Endpoint, rules: Rules
    ) -> None:
        self.settings, self.params = settings, settings.params
        self.endpoint = endpoint
        self.rules = rules
        self.model_id = info.id if "/" in info.id else rules.id_prefix + info.id
        self._info = info
        self._tools: dict[str, tuple[ToolSpec, bytes]] = {}
        self.chat_route, self.window_route = self.routes()

    @abstractmethod
    def routes(self) -> tuple[Route, Route]:
        """The `chat_route` and the `window_route`."""

    @abstractmethod
    def fields(self, request: ModelRequest, parts: Sequence[bytes]) -> Json:
        """The request but for its tools and messages. A value of `None` is not sent."""

    @abstractmethod
    def tool(self, name: str, description: str, schema: Json) -> Json:
        """One element of `tools`."""

    @abstractmethod
    def encode(self, message: Message) -> bytes:
        """One or more JSON values, joined by commas, for a message that `History` has mended."""

    @abstractmethod
    def messages(self, request: ModelRequest, parts: list[bytes]) -> list[bytes]:
        """The request's list of messages, from what `encode` made of each. May change `parts`."""

    @abstractmethod
    def read(self, event: bytes, reply: Reply) -> None:
        """Add one event to `reply`. Raises `ErrorEvent` or `msgspec.DecodeError`."""

    @abstractmethod
    def say(self, events: list[Any], reply: Reply) -> None:
        """Add events that `text_event` has decoded to `reply`, as `read` would one by one."""

    def read_text(self, events: list[bytes], reply: Reply) -> list[bytes]:
        """Add at one go the leading events that are only text, as most are. Returns the others."""
        decoded: list[Any] = []
        try:  # noqa: SIM105
            decoded.extend(map(self.text_event.decode, events))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass  # The events before it stay in the list.
        if decoded:
            self.say(decoded, reply)
        return events[len(decoded) :]

    def hides_cut(self, usage: Usage, request: ModelRequest) -> bool:
        """Whether a reply that the server calls whole has in fact met its output limit."""
        return False

    def body(self, request: ModelRequest, holder: Message | None) -> Body:
        """Encode a request that `downgrade.fit` has passed. `holder` keeps the work for the next.

        The messages come last, so that a session's requests share their bytes up to there.
        """
        tools = b",".join([self._encoded_tool(tool) for tool in request.tools])
        binds, checksum, parts = self.rules.binds_thinking, 0, []
        if binds:
            checksum = zlib.crc32(request.system.encode(errors="replace"), zlib.crc32(tools))
        if holder:
            history = holder.memo.history
            if not (isinstance(history, History) and history.is_for(self.encode, checksum)):
                history = History(self._info, self.rules, self.encode, checksum)
                holder.memo.history = history
            parts = history.encoded(request.messages, holder)
            checksum = history.checksum
        fields = self.fields(request, parts)
        if tools:
            fields["tools"] = msgspec.Raw(b"[%b]" % tools)
        if self.rules.fields or self.params.extra_body:
            fields |= {**self.rules.fields, **(self.params.extra_body or {})}
            fields.pop(self.messages_field, None)
        head = jsontext.encode({name: value for name, value in fields.items() if value is not None})
        messages = b",".join(self.messages(request, parts))
        data = b'%b,"%b":[%b]}' % (head[:-1], self.messages_field.encode(), messages)
        return Body(data, checksum if binds else None)

    def read_window(self, body: bytes) -> int | None:
        """The window in an answer from `window_route`. Raises `msgspec.DecodeError`."""
        models = msgspec.json.decode(body, type=_Listing).data
        for model in models:
            if model.id == self._info.id or len(models) == 1:  # llama-server answers to any name.
                window = model.max_model_len or (model.meta or {}).get("n_ctx")
                return window if isinstance(window, int) and window > 0 else None
        return None

    def route(self, method: str, path: str, key_header: str = "", **headers: str) -> Route:
        """`key_header` is where the API wants its key, if not in `Authorization: Bearer`."""
        key, key_header = self.endpoint.api_key, self.endpoint.key_header or key_header
        if key_header in ("", "authorization"):
            key, key_header = key and f"Bearer {key}", "authorization"
        sent = {
            "user-agent": "turnkeeper",
            "content-type": "application/json",
            "accept-encoding": "identity",
            key_header: key,
            **{name.replace("_", "-"): value for name, value in headers.items()},
            **self.endpoint.headers,
        }
        target = f"{path}?{self.endpoint.query}" if self.endpoint.query else path
        return Route(
            method,
            quote(target, safe="%/?&=:@+,;"),
            tuple((name, value) for name, value in sent.items() if value),
        )

    def top_p(self, request: ModelRequest) -> float | None:
        """The configured `top_p`, where the model takes one."""
        top_p = self.params.top_p
        return top_p if top_p and takes_temperature(self.rules, request.thinking_level) else None

    def cache_mark(self) -> Json | None:
        """The `cache_control` of a block, for a provider that caches only up to such marks."""
        retention = self.params.cache_retention
        if self.rules.cache_control_format != "anthropic" or retention == "none":
            return None
        return {"type": "ephemeral", "ttl": "1h"} if retention == "long" else {"type": "ephemeral"}

    def cache_key_fields(self, request: ModelRequest) -> Json:
        """OpenAI routes requests to a cache by a key. A session's own may name a person."""
        retention = self.params.cache_retention
        if not self.rules.supports_prompt_cache_key or retention == "none":
            return {}
        key = request.session_key and hashlib.sha256(request.session_key.encode()).hexdigest()[:32]
        return {
            "prompt_cache_key": key,
            "prompt_cache_retention": "24h" if retention == "long" else None,
        }

    def schema_format(self, schema: Json) -> Json:
        """An output schema with the name and the strictness that both of OpenAI's APIs want."""
        is_strict = self.rules.output_schema_profile != "any" and self.rules.supports_strict_mode
        return {"name": "answer", "schema": schema} | ({"strict": True} if is_strict else {})

    def _encoded_tool(self, tool: ToolSpec) -> bytes:
        kept = self._tools.get(tool.name)
        if kept is None or kept[0] != tool:
            if len(self._tools) >= _MAX_KEPT_TOOLS:
                self._tools.clear()
            rules = self.rules
            schema = tool_schema(
                tool.parameters, rules.tool_schema_profile, rules.unsupported_tool_schema_keywords
            )
            data = jsontext.encode(self.tool(portable_name(tool.name), tool.description, schema))
            kept = self._tools[tool.name] = (tool, data)
        return kept[1]


def narrowed(shape: type[msgspec.Struct], *ignored: str, **required: Any) -> Any:
    """A struct with the `required` fields, where each other field of `shape` is absent or null."""
    others = [name for name in shape.__struct_fields__ if name not in (*ignored, *required)]
    fields: list[Any] = [*required.items(), *((name, None, None) for name in others)]
    return msgspec.defstruct(shape.__name__, fields, gc=False)


def data_url(block: Image | Document) -> str:
    """A picture or a PDF as both of OpenAI's APIs take it."""
    return f"data:{block.mime_type};base64,{block.data}"


def usage_with_cache(prompt: int, output: int, read: int | None, written: int | None) -> Usage:
    """From counts whose `prompt` includes what the cache served and took in, as OpenAI's do."""
    read = min(read or 0, prompt)
    written = min(written or 0, prompt - read)
    return Usage(prompt - read - written, output, read, written, prompt + output)
