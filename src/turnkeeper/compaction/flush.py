"""The memory flush: a silent turn in which the model saves notes before a summary replaces them."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from turnkeeper.compaction.budget import Budget, scale_of, total_tokens
from turnkeeper.compaction.deadline import complete_within
from turnkeeper.compaction.fit import fit_history, fit_results
from turnkeeper.compaction.notes import APPEND_TOOL, memory_tools
from turnkeeper.config.schema import CompactionConfig
from turnkeeper.errors import CompactionError, ModelError, RunFailedError
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.runs.settings import Settings
from turnkeeper.storage.interface import Notes
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.silence import TOKEN
from turnkeeper.transcript.tokens import shorten
from turnkeeper.turn.loop import TurnHost, TurnSpec, run_turn
from turnkeeper.turn.progress import Progress

MAX_FAILURES = 3
"""In one compaction cycle."""
MAX_MODEL_CALLS = 8
MAX_OVERFLOWS = 3
MAX_OUTPUT_TOKENS = 8192

_DATE = "YYYY-MM-DD"
_PROMPT = (
    f"The older part of this conversation will soon be summarised. With {APPEND_TOOL}, save in "
    f"your note for {_DATE} what must outlast it: facts, preferences, decisions and promises. "
    f"Leave out what your notes already hold. Then reply {TOKEN}."
)
_SYSTEM_PROMPT = (
    "This turn is a memory flush, and nobody reads it. Do not carry on the conversation. "
    f"Save notes if there is anything to save, and end with {TOKEN}."
)


def flush_due(
    config: CompactionConfig,
    budget: Budget,
    *,
    context_tokens: int,
    transcript_bytes: int,
    compaction_count: int,
    flushed_at_count: int | None,
    failures: int,
    compacting: bool,
) -> bool:
    """Whether to flush now. `compacting` says that an automatic summary is about to be written."""
    flush = config.memory_flush
    if not flush.enabled or flushed_at_count == compaction_count or failures >= MAX_FAILURES:
        return False
    # Capped, or a small window would flush at its first message.
    soft_tokens = min(flush.soft_threshold_tokens, budget.trigger_tokens // 3)
    return (
        compacting
        or context_tokens >= budget.trigger_tokens - soft_tokens
        or 0 < flush.force_flush_transcript_bytes <= transcript_bytes
    )


async def run_flush(
    turn: TurnSpec, context: Context, config: CompactionConfig, notes: Notes, today: str
) -> bool:
    """Let `turn.models` save notes on `context`, with the memory tools in place of `turn.tools`.

    False, with no call, if none of them can use tools. Raises `CompactionError` if it fails.
    """
    models = [_Unwatched(model, config) for model in turn.models if model.info.supports_tools]
    if not models:
        return False
    overhead = turn.overhead_tokens(turn.models[0].info)
    scale = scale_of(context.size(overhead).tokens, overhead + total_tokens(context.messages))
    flush = config.memory_flush
    persona = shorten(turn.system, min(model.info.context_window for model in models) // 4)
    rules = (flush.system_prompt or _SYSTEM_PROMPT).replace(_DATE, today)
    turn = replace(
        turn,
        models=models,
        system=f"{persona}\n\nToday is {today}. {rules}",
        tools=memory_tools(notes, today, writable=True),
        withheld=tuple,
        needs_tools=True,
        settings=Settings(),
        max_model_calls=MAX_MODEL_CALLS,
    )
    prompt = UserMessage((flush.prompt or _PROMPT).replace(_DATE, today), turn.clock.now_ms())
    host = _Scratch(turn, config, context.messages, prompt, scale)
    try:
        await _run_until_it_fits(turn, host)
    except (ModelError, RunFailedError) as error:
        raise CompactionError(f"The memory flush failed: {error}") from error
    if host.last_save and host.last_save.is_error:
        raise CompactionError(f"The memory flush could not save its note: {host.last_save.text}")
    return True


async def _run_until_it_fits(turn: TurnSpec, host: "_Scratch") -> None:
    for overflows in range(MAX_OVERFLOWS + 1):
        try:
            await run_turn(turn, host, Progress())
            return
        except ModelError as error:
            if error.kind != "overflow" or overflows == MAX_OVERFLOWS:
                raise
            host.halve_history()


class _Unwatched:
    """A model that streams to nobody, with a deadline and a bounded reply."""

    def __init__(self, model: Model, config: CompactionConfig) -> None:
        self._model = model
        self._seconds = config.timeout_seconds
        self.info = model.info

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        request = replace(request, max_output_tokens=_output_tokens(self.info))
        return await complete_within(self._model, request, self._seconds)


class _Scratch(TurnHost):
    """Holds the flush's own messages, which no transcript ever sees."""

    def __init__(
        self,
        turn: TurnSpec,
        config: CompactionConfig,
        history: Sequence[Message],
        prompt: UserMessage,
        scale: float,
    ) -> None:
        self._turn = turn
        self._config = config
        self._history = history
        self._own: list[Message] = [prompt]
        self._scale = scale
        self._shown_tokens = self._max_history_tokens = total_tokens(history)
        self.last_save: ToolResultMessage | None = None

    def messages(self, model: ModelInfo) -> Sequence[Message]:
        budget = Budget.of(model.context_window, self._config)
        own = fit_results(self._own, budget)
        room = int((model.context_window - _output_tokens(model)) / self._scale)
        room -= self._turn.overhead_tokens(model) + total_tokens(own)
        shown = fit_history(fit_results(self._history, budget), min(room, self._max_history_tokens))
        if self._history and not shown:
            raise ModelError("bad_request", "The window has no room for the conversation.")
        self._shown_tokens = total_tokens(shown)
        return [*shown, *own]

    async def store(self, message: AssistantMessage | ToolResultMessage) -> None:
        self._own.append(message)
        if isinstance(message, ToolResultMessage) and message.tool_name == APPEND_TOOL:
            self.last_save = message

    def halve_history(self) -> None:
        self._max_history_tokens = self._shown_tokens // 2


def _output_tokens(model: ModelInfo) -> int:
    limit = model.max_output_tokens or MAX_OUTPUT_TOKENS
    return min(model.context_window // 8, limit, MAX_OUTPUT_TOKENS)
