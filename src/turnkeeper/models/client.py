"""A model behind an HTTP API."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from turnkeeper.config.schema import ModelConfig
from turnkeeper.models.classify import Fault, Refused
from turnkeeper.models.dialects import DIALECTS
from turnkeeper.models.downgrade import alternating, concede
from turnkeeper.models.explain import explain
from turnkeeper.models.model import Completion, ModelInfo, ModelRequest
from turnkeeper.models.providers import Endpoint
from turnkeeper.models.reply import Reply
from turnkeeper.models.stream import Streamer
from turnkeeper.models.transport.exchange import Transport
from turnkeeper.transcript.messages import Image, Text, Thinking, ToolCall, Usage
from turnkeeper.transcript.tokens import estimate_tokens

log = logging.getLogger(__name__)

_NEARLY_FULL = 0.9
_SMALLEST_WINDOW = 2048
_TRUNCATED_SHARE = 0.4
"""Estimates err on the high side, but not by this much."""
_CONCESSIONS: dict[Refused, str] = {
    "output": "with a smaller output budget",
    "image": "without the images",
    "signature": "without its earlier thinking",
    "thinking": "without a thinking level",
    "default_thinking": "with thinking off",
    "tools": "without tools",
    "order": "with its roles made to alternate",
}


class HttpModel:
    """Streams replies, and learns from the server what the config left out or got wrong."""

    def __init__(
        self, info: ModelInfo, settings: ModelConfig, endpoint: Endpoint, transport: Transport
    ) -> None:
        self.info = info
        self._endpoint = endpoint
        self._dialect = DIALECTS[info.api](info, settings, endpoint)
        self._streamer = Streamer(self._dialect, transport)
        self._must_ask_window = settings.context_window is None and (
            endpoint.is_local or info.api == "ollama"
        )
        self._tools_exclude_thinking = self._alternates = False
        self._warned: set[str] = set()

    async def prepare(self) -> None:
        if self._must_ask_window:
            await self._ask_window()

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        first = request = self._within_abilities(request)
        if self._alternates:
            first = request = alternating(request)
        conceded: list[Fault] = []
        has_spoken = False

        def speak(text: str) -> None:
            nonlocal has_spoken
            has_spoken = True
            on_text(text)

        while True:
            body = self._dialect.body(request)
            outcome = await self._streamer.call(body, speak)
            if self._must_ask_window and (isinstance(outcome, Reply) or outcome.kind == "overflow"):
                # It may have been down at the start, and Ollama knows only once it has loaded.
                self._must_ask_window = False
                await self._ask_window()
            if isinstance(outcome, Reply):
                break
            is_new = not has_spoken and all(f.refused != outcome.refused for f in conceded)
            if not (lesser := concede(request, outcome) if is_new else None):
                raise explain(outcome, self.info, self._endpoint)
            request = lesser
            conceded.append(outcome)

        for fault in conceded:
            self._remember(fault, first, request)
        return self._checked(outcome, request, len(body))

    async def _ask_window(self) -> None:
        if window := await self._streamer.ask_window():
            self.info = replace(self.info, context_window=window)

    def _within_abilities(self, request: ModelRequest) -> ModelRequest:
        info = self.info
        budget, cap = request.max_output_tokens, info.max_output_tokens
        tools = request.tools if info.supports_tools else ()
        level = request.thinking_level if info.reasoning else None
        return ModelRequest(
            request.system,
            request.messages,
            tools,
            min(budget, cap) if budget and cap else budget,
            "none" if tools and self._tools_exclude_thinking else level,
        )

    def _remember(self, fault: Fault, refused: ModelRequest, accepted: ModelRequest) -> None:
        """Spare later calls the refusal, now that giving way is known to help."""
        assert fault.refused
        match fault.refused:
            case "output" if not fault.input_tokens:  # The model's cap, and not a full window.
                self.info = replace(self.info, max_output_tokens=accepted.max_output_tokens)
            case "tools":
                self.info = replace(self.info, supports_tools=False)
            case "thinking":
                self.info = replace(self.info, reasoning=False)
            case "default_thinking":
                self._tools_exclude_thinking = True
            case "order":
                self._alternates = True
            case "image" | "signature" if len(refused.messages) == len(accepted.messages):
                for message, sent_as in zip(refused.messages, accepted.messages, strict=True):
                    if sent_as is not message:
                        self._dialect.substitute(message, sent_as)
        cause = explain(fault, self.info, self._endpoint)
        self._warn_once(fault.refused, f"{cause} It answered {_CONCESSIONS[fault.refused]}.")

    def _checked(self, reply: Reply, request: ModelRequest, body_bytes: int) -> Completion:
        completion = reply.completion()
        if not any(
            type(block) is ToolCall or (type(block) is Text and not block.text.isspace())
            for block in completion.content
        ):
            raise explain(self._emptiness(reply, request), self.info, self._endpoint)

        counted = completion.usage.prompt_tokens
        if 0 < counted < body_bytes / 6:  # The usual case needs no estimate.
            sent = _text_tokens(request)
            if sent > _SMALLEST_WINDOW and counted < sent * _TRUNCATED_SHARE:
                self._warn_once(
                    "truncation",
                    f"Suspected truncation: {self.info.ref} was sent about {sent} tokens and "
                    f"counted {counted}. Set its contextWindow to the server's, and for Ollama "
                    'set api to "ollama".',
                )
                output = completion.usage.output
                usage = Usage(output=output, total_tokens=output)
                return replace(completion, usage=usage, suspected_truncation=True)
        return completion

    def _emptiness(self, reply: Reply, request: ModelRequest) -> Fault:
        if reply.ending == "filtered":
            return Fault("bad_request", "its content filter withheld the reply")
        tokens = max(reply.usage.prompt_tokens, _text_tokens(request))
        window = self.info.context_window
        if tokens >= window * _NEARLY_FULL:
            text = f"it gave an empty reply to about {tokens} tokens, with a window of {window}"
            return Fault("overflow", text)
        if reply.ending == "length":
            text = "it reached its output limit before it said anything; raise its maxTokens"
            return Fault("empty_reply", text, waiting_helps=False)
        return Fault("empty_reply", "")

    def _warn_once(self, topic: str, message: str) -> None:
        log.log(logging.DEBUG if topic in self._warned else logging.WARNING, "%s", message)
        self._warned.add(topic)


def _text_tokens(request: ModelRequest) -> int:
    """An estimate of what every server counts. Pictures and thinking may count for nothing."""
    return estimate_tokens(request.system) + sum(
        estimate_tokens(message.text)
        if any(isinstance(block, Image | Thinking) for block in message.blocks)
        else message.tokens
        for message in request.messages
    )
