"""A turn's dealings with its session: what the model is sent, and what if that is too much."""

from collections.abc import Sequence
from functools import partial

import trio

from turnkeeper.compaction.budget import Budget
from turnkeeper.compaction.fit import fit_history, fit_results, squeeze_results
from turnkeeper.compaction.job import Reason
from turnkeeper.errors import CompactionError, ModelError, RunFailedError
from turnkeeper.models.model import Model, ModelInfo
from turnkeeper.runs.queue_policy import next_step
from turnkeeper.runtime.actor.state import ActiveTurn, SessionState
from turnkeeper.runtime.endings import store_messages
from turnkeeper.runtime.services.events import (
    FellBack,
    Notice,
    TextStreamed,
    ToolFinished,
    ToolStarted,
)
from turnkeeper.runtime.work import setup
from turnkeeper.runtime.work.compactor import Housekeeper
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Message, ToolResultMessage
from turnkeeper.turn.loop import Turn, TurnHost, run_turn

MAX_OVERFLOW_RECOVERIES = 3
_MAY_BE_THE_HISTORY = "If the model refuses an earlier message, /new starts afresh."
_TOO_LONG = "That message is too long for the model, which was given a summary of it instead."


class Answerer(TurnHost):
    def __init__(self, state: SessionState, active: ActiveTurn, turn: Turn) -> None:
        self._state, self._active, self._turn = state, active, turn
        self._run = active.run
        self.housekeeper = Housekeeper(state, active.run, turn)
        self.model = turn.models[0].info
        """The one that was asked last."""
        self._after_tools = False
        self._guest_overflows = 0

    async def answer(self) -> AssistantMessage:
        """The final message. Each retry carries on from what is stored, so no tool runs twice."""
        recoveries = 0
        while True:
            try:
                return await run_turn(self._turn, self, self._active.progress)
            except ModelError as error:
                if error.kind == "bad_request" and self._state.row_or_new().status == "failed":
                    raise RunFailedError(error.kind, f"{error} {_MAY_BE_THE_HISTORY}") from error
                if error.kind != "overflow":
                    raise
                self._active.between_calls.set()
                if (recoveries := recoveries + 1) > MAX_OVERFLOW_RECOVERIES:
                    raise _guidance(error) from error
                await self._recover(error)

    async def before_call(self, model: ModelInfo) -> None:
        state = self._state
        if state.chore and state.chore.has_summary:
            await self.housekeeper.catch_up()
        if len(state.queue) > len(self._active.runs):
            await state.write(self._active, self._take_in_steering)
        await self._precheck(self.housekeeper.model if self._is_smaller_guest(model) else model)
        self._active.between_calls = trio.Event()

    def messages(self, model: ModelInfo) -> Sequence[Message]:
        self.model, agent = model, self._state.agent
        budget = setup.budget_for(model, agent)
        messages = setup.messages_for(self._state.transcript.context, budget, agent)
        squeezed = self.housekeeper.squeezed_tokens
        messages = (squeezed and squeeze_results(messages, squeezed)) or messages
        if not self._is_smaller_guest(model):
            return messages
        room = (budget.trigger_tokens - self._turn.overhead_tokens(model)) >> self._guest_overflows
        return fit_history(messages, room) or messages

    def _is_smaller_guest(self, model: ModelInfo) -> bool:
        """A fallback, or one run's model, sees what fits it. Nothing is compacted for it."""
        window = setup.budget_for(model, self._state.agent).window_tokens
        return (
            model.ref != self.housekeeper.model.ref
            and window < self.housekeeper.budget.window_tokens
        )

    async def store(self, message: AssistantMessage | ToolResultMessage) -> None:
        state, run_id = self._state, self._run.id
        entry = Entry("message", state.clock.new_id(), run_id=run_id, message=message)
        await state.write(self._active, partial(state.append, [entry]))
        self._active.between_calls.set()
        self._after_tools = True
        if isinstance(message, ToolResultMessage):
            state.publish(ToolFinished(state.key, run_id, message))
            return
        for call in message.tool_calls:
            state.publish(ToolStarted(state.key, run_id, call))

    def on_text(self, text: str) -> None:
        # A background turn may yet end with the token that silences all of it.
        shown = text if self._run.request.origin == "person" else ""
        if shown != self._run.text and not self._active.scope.cancel_called:
            self._run.show(shown)
            if shown:
                self._state.publish(TextStreamed(self._state.key, self._run.id, shown))

    def on_fallback(self, model: Model, error: ModelError) -> None:
        key, ref = self._state.key, model.info.ref
        self._state.services.statistics.fallbacks[ref, error.kind] += 1
        self._state.publish(FellBack(key, self._run.id, ref, error.kind, str(error)))

    async def _take_in_steering(self) -> None:
        state, active = self._state, self._active
        waiting = [run for run in state.unended if run not in active.runs]
        settings = state.queue_settings(self._run)
        if settings.mode == "steer":
            step = next_step(settings, self._run.waiting, [run.waiting for run in waiting])
            if taken := waiting[: step.take]:
                await store_messages(
                    state, state.queue[: state.queue.index(taken[-1]) + 1], sync=False
                )
                active.runs += taken

    async def _precheck(self, model: ModelInfo) -> None:
        """Wait for room only if the request would not fit. The provider has the last word."""
        keeper, config = self.housekeeper, self._state.agent.compaction
        budget = setup.budget_for(model, self._state.agent)
        if (overhead := self._turn.overhead_tokens(model)) >= budget.window_tokens:
            raise RunFailedError(
                "overflow",
                f"The system prompt and tools take about {overhead} tokens, and {model.ref} has "
                f"room for {budget.window_tokens}. Shorten them, or choose a larger model.",
            )
        if self._after_tools and not config.mid_turn_precheck.enabled:
            return
        reply_room = min(
            budget.reserve_tokens // 2, model.max_output_tokens or budget.window_tokens
        )
        limit = budget.trigger_tokens if self._after_tools else budget.window_tokens - reply_room
        if keeper.request_tokens(budget) <= limit:
            return
        await keeper.catch_up()
        tokens = keeper.request_tokens(budget)
        if tokens <= limit or (self._after_tools and self._squeeze(budget, tokens - limit)):
            return
        if keeper.may_try(tokens):
            try:
                await self._compact("threshold", budget, tokens)
            except CompactionError:
                return  # It has been reported, and the estimate may be wrong.

    async def _recover(self, overflow: ModelError) -> None:
        keeper, agent = self.housekeeper, self._state.agent
        if self._is_smaller_guest(self.model):
            self._guest_overflows += 1
            return
        if await keeper.catch_up():
            return
        budget = setup.budget_for(self.model, agent)
        if overflow.limit_tokens and overflow.limit_tokens < budget.window_tokens:
            budget = Budget.of(overflow.limit_tokens, agent.compaction)
        counted = overflow.input_tokens or overflow.attempted_tokens
        tokens = counted or max(keeper.request_tokens(budget), budget.trigger_tokens + 1)
        try:
            if not agent.compaction.enabled:
                raise CompactionError("Compaction is turned off.")
            await self._compact("overflow", budget, tokens)
        except CompactionError as error:
            if not self._squeeze(budget, max(tokens - budget.trigger_tokens, 1)):
                raise _guidance(error) from error

    async def _compact(self, reason: Reason, budget: Budget, tokens: int) -> None:
        await self.housekeeper.compact_now(reason, budget, tokens)
        state = self._state
        if (
            not self._after_tools
            and self._run.record.entry_id not in state.transcript.context.recent_ids
        ):
            state.publish(Notice(state.key, _TOO_LONG))

    def _squeeze(self, budget: Budget, excess_tokens: int) -> bool:
        """Shorten tool results in this turn's requests, if that frees this much more."""
        excess_tokens += self.housekeeper.squeezed_tokens
        messages = fit_results(self._state.transcript.context.messages, budget)
        if enough := squeeze_results(messages, excess_tokens) is not None:
            self.housekeeper.squeezed_tokens = excess_tokens
        return enough


def _guidance(cause: Exception) -> RunFailedError:
    return RunFailedError(
        "overflow",
        "The conversation does not fit the model's context window. Send the message again, "
        f"or use /compact, or /new to start afresh. {cause}",
    )
