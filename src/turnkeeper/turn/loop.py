"""Ask the model, run the tools that it calls, and ask again until it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.clock import Clock
from turnkeeper.config.schema import Prices
from turnkeeper.errors import ModelError, RunFailedError
from turnkeeper.models.fallback import call_with_fallback
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.tools.function import AnyTool, ToolContext, ToolResult
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Cost,
    Message,
    ToolCall,
    ToolResultMessage,
    Usage,
)
from turnkeeper.turn.progress import Progress
from turnkeeper.turn.prompt import estimate_prompt

MAX_MODEL_CALLS = 200
_FREE = Cost(0.0, 0.0, 0.0, 0.0, 0.0)


class Turn(msgspec.Struct, frozen=True, kw_only=True):
    """What stays the same through a turn."""

    models: Sequence[Model]
    system: str
    tools: Sequence[AnyTool]
    context: ToolContext
    clock: Clock
    thinking_level: str | None = None
    max_model_calls: int = MAX_MODEL_CALLS
    needs_tools: bool = False
    """Whether any tool is the program's own, so that the model must not be asked without them."""
    withheld: Callable[[], Collection[str]] = tuple
    """The names of the tools that are of no use yet. A compaction or a note may change that."""

    def offered(self, model: ModelInfo) -> Sequence[AnyTool]:
        """The tools that the next request to `model` names."""
        withheld = self.withheld()
        return [t for t in self.tools if t.name not in withheld] if model.supports_tools else ()

    def overhead_tokens(self, model: ModelInfo) -> int:
        """An estimate of what each request holds besides its messages."""
        return estimate_prompt(self.system) + sum([tool.tokens for tool in self.offered(model)])


class TurnHost(ABC):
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

    def on_fallback(self, model: Model, error: ModelError) -> None:
        return


async def run_turn(turn: Turn, host: TurnHost, progress: Progress) -> AssistantMessage:
    """Return the final message, which is the caller's to store. Overflow is raised to it too."""
    models = turn.models

    async def attempt(model: Model) -> tuple[Model, Completion]:
        text = ""

        def on_text(piece: str) -> None:
            nonlocal text
            text += jsontext.well_formed(piece)
            progress.write(text)
            host.on_text(progress.text)

        on_text(text)
        request = ModelRequest(
            turn.system,
            host.messages(model.info),
            [tool.spec for tool in turn.offered(model.info)],
            model.info.max_output_tokens,
            turn.thinking_level,
            needs_tools=turn.needs_tools,
            session_key=turn.context.session_key,
        )
        return model, await model.complete(request, on_text)

    for _ in range(turn.max_model_calls):
        await host.before_call(models[0].info)
        model, completion = await call_with_fallback(models, attempt, on_fallback=host.on_fallback)
        models = models[models.index(model) :]  # What has failed in this turn is not asked again.
        message = _as_message(completion, model.info, turn.clock.now_ms())
        progress.add(message)
        if not message.tool_calls:
            return message
        await host.store(message)
        host.on_text(progress.text)
        for call in message.tool_calls:
            await host.store(await _answer(call, turn))
    raise RunFailedError(
        "tool_loop", f"The model called tools {turn.max_model_calls} times without answering."
    )


async def _answer(call: ToolCall, turn: Turn) -> ToolResultMessage:
    if tool := next((tool for tool in turn.tools if tool.name == call.name), None):
        result = await tool.answer(call, turn.context)
    else:
        result = ToolResult.failure(f"Not run: there is no tool named {call.name!r}.")
    return ToolResultMessage(
        result.content, call.id, call.name, result.is_error, turn.clock.now_ms()
    )


def _as_message(completion: Completion, model: ModelInfo, now_ms: int) -> AssistantMessage:
    calls_tools = any(isinstance(block, ToolCall) for block in completion.content)
    return AssistantMessage(
        completion.content,
        api=model.api,
        provider=model.provider,
        model=model.id,
        usage=priced(completion.usage, model.prices),
        stop_reason="toolUse" if calls_tools else completion.stop_reason,
        timestamp=now_ms,
        response_id=completion.response_id,
    )


def priced(usage: Usage, prices: Prices) -> Usage:
    parts = (
        usage.input * prices.input / 1e6,
        usage.output * prices.output / 1e6,
        usage.cache_read * prices.cache_read / 1e6,
        usage.cache_write * prices.cache_write / 1e6,
    )
    total_tokens = usage.prompt_tokens + usage.output
    cost = Cost(*parts, sum(parts)) if any(parts) else _FREE
    return replace(usage, total_tokens=total_tokens, cost=cost)
