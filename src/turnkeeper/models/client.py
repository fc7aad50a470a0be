"""A model behind an HTTP API.

A refused request is sent again, changed, only while the model has said nothing. A change is
remembered only once it has helped: a correction for the model, and a concession for the session.
"""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence, Set

from msgspec.structs import replace

from turnkeeper.config.schema import ModelConfig
from turnkeeper.errors import ModelError
from turnkeeper.models.classify import Fault, Refused
from turnkeeper.models.dialects import dialect_of
from turnkeeper.models.dialects.dialect import Body, Dialect
from turnkeeper.models.downgrade import Concession, concessions, corrected, fit, lower_budget
from turnkeeper.models.explain import explain
from turnkeeper.models.history import portable_name
from turnkeeper.models.model import Completion, LeftOut, ModelInfo, ModelRequest
from turnkeeper.models.providers import Endpoint
from turnkeeper.models.reply import Reply
from turnkeeper.models.rules import EFFORTS, Rules
from turnkeeper.models.stream import Streamer
from turnkeeper.models.transport.exchange import Transport
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
)
from turnkeeper.transcript.tokens import estimate_tokens

log = logging.getLogger(__name__)

_MAX_SESSIONS = 4096
"""How many sessions' concessions are kept. A session that is forgotten is refused once more."""
_NEARLY_FULL = 0.9
_SMALLEST_CUT_TOKENS = 1000
"""Servers cut a prompt to at least half of their window, and none has a window under 2,048."""
_CUT_SHARE = 0.4
"""Estimates err on the high side, but not by this much."""
_CUT_SHARE_AT_A_WINDOW = 0.65
"""For a count that is a power of two, as windows are. That is seldom chance."""
_WINDOW_SLACK_TOKENS = 4
_REPEATS = re.compile(r"(.)\1{3,}", re.DOTALL)
_ATTACHMENTS: tuple[LeftOut, ...] = ("images", "documents")
_NOTHING: Set[Concession] = frozenset()
_LEVELS = {False: "off", True: "adaptive", "none": "off"} | {
    level: level for level in ("off", "adaptive", *EFFORTS[1:])
}


class _Attempts:
    """One call's request, as refusals change it."""

    def __init__(self, request: ModelRequest, rules: Rules, conceded: Set[Concession]) -> None:
        self.request, self.rules, self.conceded = request, rules, conceded
        self.sent, self.left_out = fit(request, rules, conceded)
        self.faults: dict[Refused, Fault] = {}
        """The first refusal of each part."""
        self._earlier = conceded
        self._options: dict[Refused, Iterator[Set[Concession]]] = {}
        self._chosen: dict[Refused, Set[Concession]] = {}

    def give_way(self, fault: Fault) -> bool:
        """Change the request to suit a refusal. Returns whether there is anything new to try."""
        # Servers that take no PDFs say so in too many ways to list.
        is_unexplained = fault.kind == "bad_request" and not fault.filtered
        refused = fault.refused or ("documents" if is_unexplained else None)
        if refused is None:
            return False
        before = (self.sent, self.rules)
        if refused not in self.faults:
            self.faults[refused] = fault
            self._options[refused] = concessions(self.request, self.rules, self.conceded, refused)
            self.rules = corrected(self.rules, refused)
            budget = self.request.max_output_tokens
            if refused == "output" and (budget := lower_budget(budget, fault)):
                self.request = replace(self.request, max_output_tokens=budget)
        if chosen := next(self._options[refused], None):
            self._chosen[refused] = chosen
            self.conceded = frozenset(self._earlier).union(*self._chosen.values())
        self.sent, self.left_out = fit(self.request, self.rules, self.conceded)
        # Even an old attachment is reported by the call in which it is refused.
        parts = {part for chosen in self._chosen.values() for part, _ in chosen}
        self.left_out += [k for k in _ATTACHMENTS if k in parts and k not in self.left_out]
        return (self.sent, self.rules) != before


class HttpModel:
    """Streams replies, and learns from the server what the config left out or got wrong."""

    def __init__(
        self,
        info: ModelInfo,
        settings: ModelConfig,
        endpoint: Endpoint,
        rules: Rules,
        transport: Transport,
    ) -> None:
        self.info = info
        self.endpoint = endpoint
        self._settings = settings
        self._dialect = dialect_of(info.api)(info, settings, endpoint, rules)
        self._streamer = Streamer(self._dialect, transport)
        self._must_ask_window = settings.context_window is None and (
            endpoint.is_local or info.api == "ollama"
        )
        thinking = settings.params.thinking
        self._level = _LEVELS.get(thinking) if isinstance(thinking, str | bool) else None
        self._conceded: dict[str | None, Set[Concession]] = {}
        self._warned: set[str] = set()

    @property
    def address(self) -> str:
        """The server's host, and its port if that is not the usual one."""
        return self.endpoint.authority

    async def prepare(self) -> None:
        """Ask a self-hosted server for its context window, unless the config gives it."""
        if self._must_ask_window:
            await self._ask_window()

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        """See `Model.complete`."""
        dialect, holder = self._dialect, request.messages[0] if request.messages else None
        conceded = self._conceded.get(request.session_key, _NOTHING)
        attempts = _Attempts(self._with_settings(request), dialect.rules, conceded)
        has_spoken = False

        def speak(text: str) -> None:
            nonlocal has_spoken
            has_spoken = True
            on_text(text)

        body = dialect.body(attempts.sent, holder)
        while True:
            outcome = await self._streamer.call(body.data, speak)
            if self._must_ask_window and (isinstance(outcome, Reply) or outcome.kind == "overflow"):
                # It may have been down at the start, and Ollama knows only once it has loaded.
                self._must_ask_window = False
                await self._ask_window()
            if isinstance(outcome, Reply):
                break
            refused_body = body
            if not has_spoken and attempts.give_way(outcome):
                if attempts.rules != dialect.rules:
                    dialect = type(dialect)(
                        self.info, self._settings, self.endpoint, attempts.rules
                    )
                body = dialect.body(attempts.sent, holder)
            if body == refused_body:
                raise self._error(outcome)

        if attempts.faults:
            self._remember(attempts, dialect)
        try:
            return self._checked(outcome, attempts, body)
        except ModelError as error:
            error.usage = outcome.usage
            raise

    async def _ask_window(self) -> None:
        if window := await self._streamer.ask_window():
            self.info = replace(self.info, context_window=window)

    def _with_settings(self, request: ModelRequest) -> ModelRequest:
        """The request within the model's output limit, and with `params` where it is silent."""
        budget, cap = request.max_output_tokens, self.info.max_output_tokens
        params, temperature = self._settings.params, request.temperature
        return replace(
            request,
            max_output_tokens=min(budget, cap) if budget and cap else budget or params.max_tokens,
            temperature=params.temperature if temperature is None else temperature,
            thinking_level=request.thinking_level or self._level,
        )

    def _remember(self, attempts: _Attempts, dialect: Dialect) -> None:
        """Spare later calls the refusals, now that giving way is known to help."""
        if dialect.rules != self._dialect.rules:
            self._dialect = dialect
        if attempts.conceded:
            self._conceded.pop(attempts.request.session_key, None)
            self._conceded[attempts.request.session_key] = attempts.conceded
            if len(self._conceded) > _MAX_SESSIONS:
                del self._conceded[next(iter(self._conceded))]
        for refused, fault in attempts.faults.items():
            if refused == "output" and not fault.input_tokens:  # The model's cap, not the window's.
                self.info = replace(self.info, max_output_tokens=attempts.sent.max_output_tokens)
            level = logging.DEBUG if refused in self._warned else logging.WARNING
            log.log(level, "%s It answered once that was changed.", self._error(fault))
            self._warned.add(refused)

    def _checked(self, reply: Reply, attempts: _Attempts, body: Body) -> Completion:
        request, left_out = attempts.sent, attempts.left_out
        counted, rules = reply.usage.prompt_tokens, self._dialect.rules
        # The usual count is about a quarter of the bytes, and needs no estimate.
        is_low = _SMALLEST_CUT_TOKENS <= counted < len(body.data) / 6
        if is_low and rules.may_cut_prompts and (sent := _tokens_if_cut(request, counted)):
            text = f"it was sent about {sent} tokens and read only {counted}"
            advice = 'set its contextWindow to the server\'s, and for Ollama set api to "ollama"'
            raise self._error(Fault("overflow", f"{text}; {advice}"))
        if reply.ending == "stop" and self._dialect.hides_cut(reply.usage, request):
            reply.ending = "length"
        for part in reply.parts.values():
            if part.name.startswith("_"):
                names = (tool.name for tool in request.tools)
                part.name = next((n for n in names if portable_name(n) == part.name), part.name)
        completion = reply.completion(body.checksum)
        if not any(
            type(block) is ToolCall or (type(block) is Text and not block.text.isspace())
            for block in completion.content
        ) and (fault := self._emptiness(completion, attempts.request)):
            raise self._error(fault)
        return replace(completion, left_out=tuple(left_out)) if left_out else completion

    def _emptiness(self, completion: Completion, request: ModelRequest) -> Fault | None:
        """Why a reply with nothing in it is an error, if it is one."""
        if completion.stop_reason == "filtered":
            return Fault("bad_request", "its content filter withheld the reply", filtered=True)
        if completion.stop_reason == "refused":
            return Fault("bad_request", "the model declined to answer", filtered=True)
        if completion.stop_reason == "interrupted":
            return Fault("server_error", "it was interrupted before it said anything")
        estimate = estimate_tokens(request.system) + _text_tokens(request.messages)
        tokens, window = max(completion.usage.prompt_tokens, estimate), self.info.context_window
        if tokens >= window * _NEARLY_FULL:
            text = f"it gave an empty reply to about {tokens} tokens, with a window of {window}"
            return Fault("overflow", text)
        if completion.stop_reason == "length":
            text = "it reached its output limit before it said anything; raise its maxTokens"
            return Fault("empty_reply", text, waiting_helps=False)
        if request.messages and type(request.messages[-1]) is ToolResultMessage:
            return None  # It has nothing to add to what the tool did.
        return Fault("empty_reply", "")

    def _error(self, fault: Fault) -> ModelError:
        return explain(fault, self.info, self.endpoint)


def _tokens_if_cut(request: ModelRequest, counted: int) -> int | None:
    """About how many tokens were sent, if the server must have cut them to count so few."""
    messages = request.messages
    in_messages = _text_tokens(messages)
    sent = estimate_tokens(request.system) + in_messages
    is_a_window = abs(counted - 2 ** round(math.log2(counted))) <= _WINDOW_SLACK_TOKENS
    share = _CUT_SHARE_AT_A_WINDOW if is_a_window else _CUT_SHARE
    if counted >= sent * share:
        return None
    # Some servers leave out of the count what their cache served: the system prompt, or all of the
    # last request.
    replies = [at for at, message in enumerate(messages) if type(message) is AssistantMessage]
    uncached = [in_messages, *(_text_tokens(messages[at:]) for at in replies[-1:])]
    return None if any(share * new <= counted <= 2 * new for new in uncached) else sent


def _text_tokens(messages: Sequence[Message]) -> int:
    """A low estimate. Pictures and thinking may count for nothing, and padding for very little."""
    return sum(estimate_tokens(_REPEATS.sub(r"\1", message.text)) for message in messages)
