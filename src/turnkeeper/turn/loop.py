"""Ask the model, run the tools that it calls, and ask again until it answers.

Invariants:

- A message is stored before any of its calls starts. `calls` has the order in which they run.
- No call runs from a message that is not whole.
- No markup is shown or stored.
- Every model call that returned is counted in the run's `Progress`, whatever becomes of the run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.clock import Clock
from turnkeeper.config.schema import ToolPolicy
from turnkeeper.errors import ModelError, RunFailedError
from turnkeeper.models import prices
from turnkeeper.models.fallback import call_with_fallback
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.plugins.registry import Plugins
from turnkeeper.runs.settings import NONE, Settings
from turnkeeper.tools import outputs
from turnkeeper.tools.context import ToolContext, ToolProgress
from turnkeeper.tools.tool import Tool
from turnkeeper.transcript.entries import REFUSALS
from turnkeeper.transcript.markup import MarkupFilter, blocks_without_markup
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResultMessage,
)
from turnkeeper.transcript.refusals import EARLIER_MESSAGES, FILTERED, without_earlier
from turnkeeper.turn import demands
from turnkeeper.turn.calls import Caller, CountCall, WaitHost, not_counted, planned
from turnkeeper.turn.progress import Progress
from turnkeeper.turn.prompt import estimate_prompt

MAX_MODEL_CALLS = 200
_AFTER_A_REFUSAL = "What was refused is left out of later requests."


class TurnSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What stays the same through a turn."""

    models: Sequence[Model]
    system: str
    tools: Sequence[Tool]
    context: ToolContext
    clock: Clock
    thinking_level: str | None = None
    settings: Settings = Settings()
    plugins: Plugins = Plugins()
    policies: Sequence[ToolPolicy] = ()
    count_tool: CountCall = not_counted
    max_model_calls: int = MAX_MODEL_CALLS
    needs_tools: bool = False
    """Whether any tool is the program's own, so that the model must not be asked without them."""
    withheld: Callable[[], Collection[str]] = tuple
    """The names of the tools that are of no use yet. A compaction or a note may change that."""

    def offered(self, model: ModelInfo) -> Sequence[Tool]:
        """The tools that the next request to `model` names."""
        withheld = self.withheld()
        return [t for t in self.tools if t.name not in withheld] if model.supports_tools else ()

    def overhead_tokens(self, model: ModelInfo) -> int:
        """An estimate of what each request holds besides its messages."""
        return estimate_prompt(self.system) + sum([tool.tokens for tool in self.offered(model)])


class TurnHost(WaitHost, ABC):
    """Where a turn gets its messages and puts its own. The rest is for those who watch."""

    @abstractmethod
    def messages(self, model: ModelInfo) -> Sequence[Message]:
        """The conversation so far, for the next request to `model`."""

    @abstractmethod
    async def store(self, message: AssistantMessage | ToolResultMessage) -> None:
        """Add a tool call or its result to the conversation. The call runs once this returns."""

    async def before_call(self, model: ModelInfo) -> None:
        """The moment between model calls, when the conversation may change."""
        return

    def on_text(self, text: str) -> None:
        """All that may be shown of the run so far. A retry takes back the failed attempt's text."""
        return

    def on_tool_progress(self, call: ToolCall, progress: ToolProgress) -> None:
        return

    def on_failed_call(self, model: Model, error: ModelError) -> None:
        """It may be tried again, or the next model may be."""
        return

    def on_fallback(self, model: Model, error: ModelError) -> None:
        return


async def run_turn(turn: TurnSpec, host: TurnHost, progress: Progress) -> AssistantMessage:
    """Return the final message, which is the caller's to store, and keep `progress` up to date.

    Raises `ModelError` if no model answers; after an overflow, the caller may make room and call
    again with the same `progress`. Raises `RunFailedError` if the request is refused for its
    content, if the model's calls lead nowhere, or if it will not do what `turn.settings` demand.
    """
    asker = _Asker(turn, host, progress)
    for _ in range(turn.max_model_calls):
        await host.before_call(asker.model.info)
        message = await asker.ask()
        if not message.tool_calls:
            progress.add(message)
            return message
        progress.add(message := planned(message, turn.tools, turn.clock))
        await host.store(message)
        host.on_text(progress.text)
        progress.repetition.check(message, await caller_for(turn, host).answer_all(message))
    raise RunFailedError(
        "tool_loop", f"The model called tools {turn.max_model_calls} times without answering."
    )


def caller_for(turn: TurnSpec, host: TurnHost) -> Caller:
    """What answers the turn's tool calls."""
    return Caller(
        turn.tools,
        turn.context,
        turn.plugins,
        turn.clock,
        host.store,
        host.on_tool_progress,
        host,
        turn.policies,
        turn.count_tool,
    )


class _Asker:
    """Gets the model's next message, through retries, fallbacks and refusals."""

    def __init__(self, turn: TurnSpec, host: TurnHost, progress: Progress) -> None:
        self._turn, self._host, self._progress = turn, host, progress
        self._models = turn.models
        self._sent: Sequence[Message] = ()
        self._output = outputs.restored(turn.settings.output) if turn.settings.output else None
        self._choice: str | None = None
        self._retry: Sequence[Message] = ()
        """The last answer and what was wrong with it, if it fell short of the run's settings."""

    @property
    def model(self) -> Model:
        """The one that is asked first. A model that has failed in this turn is not asked again."""
        return self._models[0]

    async def ask(self) -> AssistantMessage:
        """The next message, which makes a call that is forced, or fits the run's output."""
        self._choice = demands.choice_now(self._turn.settings.tool_choice, self._progress.messages)
        self._retry, attempts = (), 0
        while True:
            message, attempts = await self._ask_past_refusals(), attempts + 1
            verdict = demands.accepted(message, self._choice, self._output)
            if isinstance(verdict, AssistantMessage):
                return verdict
            self._discard(message)
            self._progress.write("")
            if attempts == demands.MAX_ATTEMPTS or not verdict.correction:
                raise verdict.error(self.model.info.ref, attempts)
            self._retry = verdict.retry(message)
            if verdict.kind == outputs.INVALID_OUTPUT:
                self._choice = NONE  # Some servers can enforce a schema only with no tool to call.

    async def _ask_past_refusals(self) -> AssistantMessage:
        """The next message. After a refusal for content, it may leave out earlier messages."""
        answer = await self._ask_chain(alone=False)
        # The cause may be a message that the model has never answered, such as one overheard in a
        # group. If the newest is accepted without those, it is not to blame.
        if _is_refusal(answer) and without_earlier(self._sent) != list(self._sent):
            self._discard(answer)
            answer = await self._ask_chain(alone=True)
        if isinstance(answer, ModelError):
            raise RunFailedError(FILTERED, f"{answer} {_AFTER_A_REFUSAL}") from answer
        if _is_refusal(answer) and not answer.text.strip():
            self._discard(answer)
            text = f"{self.model.info.ref} refused the request for its content. {_AFTER_A_REFUSAL}"
            raise RunFailedError(FILTERED, text)
        return answer

    async def _ask_chain(self, *, alone: bool) -> AssistantMessage | ModelError:
        """If no model answers, an error is raised; but it is returned if any filter refused."""
        filtered: list[ModelError] = []

        async def attempt(model: Model) -> tuple[Model, AssistantMessage]:
            try:
                return model, await self._attempt(model, alone)
            except ModelError as error:
                self._host.on_failed_call(model, error)
                if error.filtered:
                    filtered.append(error)
                raise

        try:
            model, message = await call_with_fallback(
                self._models, attempt, on_fallback=self._host.on_fallback
            )
        except ModelError as error:
            if filtered and error.kind != "overflow":
                return filtered[0]
            raise
        self._models = self._models[self._models.index(model) :]
        return message

    async def _attempt(self, model: Model, alone: bool) -> AssistantMessage:
        turn, host, progress = self._turn, self._host, self._progress
        info, written, markup = model.info, "", MarkupFilter()
        is_shown = not demands.is_forced(self._choice)  # Text in place of a call is discarded.

        def on_text(piece: str) -> None:
            nonlocal written
            written += jsontext.well_formed(piece)
            if is_shown:
                progress.write(markup.visible(written))
            host.on_text(progress.text)

        on_text("")
        self._sent = host.messages(info)
        messages = without_earlier(self._sent) if alone else self._sent
        specs, settings = [tool.spec for tool in turn.offered(info)], turn.settings
        if self._choice:
            demands.require_offered(self._choice, [spec.name for spec in specs], info.ref)
        request = ModelRequest(
            turn.system,
            [*messages, *self._retry] if self._retry else messages,
            specs,
            settings.max_output_tokens or info.max_output_tokens,
            turn.thinking_level,
            temperature=settings.temperature,
            tool_choice=self._choice if specs else None,
            output_schema=self._output.asked_schema if self._output else None,
            needs_tools=turn.needs_tools,
            session_key=turn.context.session_key,
        )
        completion = await model.complete(request, on_text)
        message = _as_message(completion, info, turn.clock.now_ms())
        if fault := _fault_of(completion, message, request, info):
            self._discard(message)
            raise fault
        if alone:
            message = replace(message, left_out=(*message.left_out, EARLIER_MESSAGES))
        return message

    def _discard(self, answer: AssistantMessage | ModelError) -> None:
        """A message that is not kept has been paid for all the same."""
        if isinstance(answer, AssistantMessage) and answer.usage:
            self._progress.count(answer.usage)


def _is_refusal(answer: AssistantMessage | ModelError) -> bool:
    return isinstance(answer, ModelError) or answer.stop_reason in REFUSALS


def _fault_of(
    completion: Completion, message: AssistantMessage, request: ModelRequest, model: ModelInfo
) -> ModelError | None:
    """Why an answer that came is of no use, so that this model or the next is asked again."""
    if completion.stop_reason == "interrupted":
        return ModelError("server_error", f"{model.ref} broke off its reply.")
    if message.tool_calls or message.text.strip() or _is_refusal(message):
        return None
    if completion.stop_reason == "length":
        text = f"{model.ref} reached its output limit before it said anything."
        return ModelError("empty_reply", text, waiting_helps=False)
    may_have_nothing_to_add = isinstance(request.messages[-1], ToolResultMessage)
    if completion.text.strip() and not may_have_nothing_to_add:
        return ModelError("empty_reply", f"{model.ref} wrote only its reasoning.")
    return None


def _as_message(completion: Completion, model: ModelInfo, now_ms: int) -> AssistantMessage:
    blocks = blocks_without_markup(completion.content)
    stop_reason = completion.stop_reason
    if stop_reason in REFUSALS:
        blocks = [block for block in blocks if not isinstance(block, ToolCall)]
    elif completion.is_whole:
        stop_reason = "toolUse" if any(isinstance(each, ToolCall) for each in blocks) else "stop"
    return AssistantMessage(
        tuple(blocks),
        api=model.api,
        provider=model.provider,
        model=model.id,
        usage=prices.priced(completion.usage, model.prices, now_ms),
        stop_reason=stop_reason,
        timestamp=now_ms,
        response_id=completion.response_id,
        left_out=completion.left_out,
    )
