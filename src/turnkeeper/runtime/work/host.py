"""A turn's dealings with its session: what the model is sent, and what if that is too much."""

from collections.abc import Sequence
from functools import partial

import trio

from turnkeeper.compaction.budget import Budget, budget_for
from turnkeeper.compaction.fit import fit_history, fit_results, squeeze_results
from turnkeeper.compaction.job import Reason
from turnkeeper.errors import CompactionError, ModelError, RunFailedError
from turnkeeper.models.model import Model, ModelInfo
from turnkeeper.runs.waits import Wait, WaitingCall
from turnkeeper.runtime.actor.children import Setback
from turnkeeper.runtime.actor.ports import TurnPort
from turnkeeper.runtime.services.events import (
    FellBack,
    Notice,
    TextStreamed,
    ToolFinished,
    ToolProgressed,
    ToolStarted,
)
from turnkeeper.runtime.work import setup
from turnkeeper.runtime.work.compactor import Compactor
from turnkeeper.sessions.rows import is_paused
from turnkeeper.tools.context import ToolProgress
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from turnkeeper.transcript.stand_ins import NOT_STARTED, UNKNOWN_OUTCOME
from turnkeeper.turn.calls import Caller
from turnkeeper.turn.loop import TurnHost, TurnSpec, caller_for, run_turn

MAX_OVERFLOW_RECOVERIES = 3
SLOW_TOOL_SECONDS = 0.1
"""Past this, a turn gives up its slot, its lock and its open files until its tools are done."""
_MAY_BE_THE_HISTORY = "If the model refuses an earlier message, /new starts afresh."
_TOO_LONG = "That message is too long for the model, which was given a summary of it instead."


class SessionTurnHost(TurnHost):
    """Gives the model-and-tool loop the session's messages, and stores the loop's own."""

    def __init__(self, port: TurnPort, spec: TurnSpec) -> None:
        self._port, self._spec = port, spec
        self._session, self._turn, self._run = port.session, port.turn, port.run
        self._agent = port.session.agent
        self.compactor = Compactor(port, spec)
        self.model = spec.models[0].info
        """The model that was asked last."""
        self.fallback_cause = ""
        """Why the first model was given up, if it was."""
        self._after_tools = False
        self._calling: AssistantMessage | None = None
        """The message whose tool calls are running."""
        self._calls_left = 0
        self._fallback_overflows = 0

    @property
    def caller(self) -> Caller:
        return caller_for(self._spec, self)

    async def answer(self) -> AssistantMessage:
        """The final message. Each retry carries on from what is stored, so no tool runs twice."""
        recoveries = 0
        while True:
            try:
                return await run_turn(self._spec, self, self._turn.progress)
            except ModelError as error:
                if error.kind == "bad_request" and self._session.row_or_new().status == "failed":
                    raise RunFailedError(error.kind, f"{error} {_MAY_BE_THE_HISTORY}") from error
                if error.kind != "overflow":
                    raise
                self._turn.between_calls.set()
                if (recoveries := recoveries + 1) > MAX_OVERFLOW_RECOVERIES:
                    raise _guidance(error) from error
                await self._recover(error)

    async def before_call(self, model: ModelInfo) -> None:
        port, self._calling = self._port, None
        self._turn.until_paused.add(port.scope)
        if is_paused(self._session.row):
            self._turn.pause()
            await trio.lowlevel.checkpoint()
        if not self._turn.slot.is_held:
            await port.take_slot()
        if (compaction := port.compactions.under_way) and compaction.has_summary:
            await self.compactor.catch_up()
        await port.take_in_steering()
        await self._precheck(self.compactor.model if self._is_smaller_fallback(model) else model)
        self._turn.between_calls = trio.Event()

    def messages(self, model: ModelInfo) -> Sequence[Message]:
        self.model, self._turn.model, agent = model, model.ref, self._agent
        budget = budget_for(model, agent)
        messages = setup.messages_for(self._port.context, budget, agent)
        squeezed = self.compactor.squeezed_tokens
        messages = (squeezed and squeeze_results(messages, squeezed)) or messages
        if not self._is_smaller_fallback(model):
            return messages
        room = (
            budget.trigger_tokens - self._spec.overhead_tokens(model)
        ) >> self._fallback_overflows
        return fit_history(messages, room) or messages

    def _is_smaller_fallback(self, model: ModelInfo) -> bool:
        """A fallback, or one run's model, sees what fits it. Nothing is compacted for it."""
        if model is (own := self.compactor.model) or model.ref == own.ref:
            return False
        window = budget_for(model, self._agent).window_tokens
        return window < self.compactor.budget.window_tokens

    async def store(
        self, message: AssistantMessage | ToolResultMessage, entry_id: str | None = None
    ) -> None:
        session, run_id = self._session, self._run.id
        self._turn.until_paused.discard(self._port.scope)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._calls_left -= isinstance(message, ToolResultMessage)
        entry = Entry("message", entry_id or session.clock.new_id(), run_id=run_id, message=message)
        await self._port.append(entry)
        self._turn.between_calls.set()
        self._turn.setbacks.clear()
        self._after_tools = True
        if isinstance(message, ToolResultMessage):
            self._turn.progress.count_result(message)
            session.publish(ToolFinished(session.key, run_id, message))
        else:
            self.watch_calls(message)

    def watch_calls(self, message: AssistantMessage) -> None:
        """The message's calls are about to run."""
        session = self._session
        for call in message.tool_calls:
            session.publish(ToolStarted(session.key, self._run.id, call))
        self._make_way_if_slow(message, len(message.tool_calls))

    def unanswered_calls(self) -> list[ToolCall]:
        """The calls of this run's last message that a crash left with no result."""
        messages = self._turn.progress.messages
        calls = messages[-1].tool_calls if messages else ()
        recent = self._port.context.recent if calls else ()
        results: Sequence[Message] = ()
        for at in reversed(range(len(recent))):  # Notes, and other writers' entries, may follow.
            if isinstance(asking := recent[at], AssistantMessage) and calls[-1] in asking.blocks:
                results = recent[at + 1 : at + 1 + len(calls)]
                break
        return [
            call
            for call, result in zip(calls, results, strict=False)
            if isinstance(result, ToolResultMessage)
            and result.tool_call_id == call.id
            and result.content in (UNKNOWN_OUTCOME, NOT_STARTED)
        ]

    async def resume_calls(self) -> None:
        if unanswered := self.unanswered_calls():
            self._make_way_if_slow(message := self._turn.progress.messages[-1], len(unanswered))
            await self.caller.resume(message, unanswered)

    async def open_wait(self, call: WaitingCall) -> Wait:
        return await self._port.open_wait(call)

    async def find_wait(self, wait_id: str) -> Wait | None:
        stored = await self._session.storage.waits.find(wait_id)
        return stored.wait if stored else None

    async def fail_wait(self, wait: Wait, reason: str) -> None:
        await self._port.fail_wait(wait, reason)

    def on_text(self, text: str) -> None:
        self._turn.heard_at = trio.current_time()
        # A background turn may yet end in silence, and a typed answer has yet to be checked.
        request = self._run.request
        shown = text if request.origin == "person" and not request.output else ""
        if shown != self._run.text and not self._turn.dismissed:
            self._run.show(shown)
            if shown:
                self._session.publish(TextStreamed(self._session.key, self._run.id, shown))

    def on_tool_progress(self, call: ToolCall, progress: ToolProgress) -> None:
        if not self._turn.dismissed:
            key, run_id = self._session.key, self._run.id
            told = (progress.text, progress.done, progress.total)
            self._session.publish(ToolProgressed(key, run_id, call.id, call.name, *told))

    def on_failed_call(self, model: Model, error: ModelError) -> None:
        self._turn.setbacks.append(Setback(model.info.ref, str(error)))

    def on_fallback(self, model: Model, error: ModelError) -> None:
        session, ref = self._session, model.info.ref
        session.services.statistics.fallbacks[ref, error.kind] += 1
        self.fallback_cause = self.fallback_cause or str(error)
        session.publish(FellBack(session.key, self._run.id, ref, error.kind, str(error)))

    def _make_way_if_slow(self, message: AssistantMessage, calls: int) -> None:
        self._calling, self._calls_left = message, calls
        slow_at = trio.current_time() + SLOW_TOOL_SECONDS
        self._session.services.alarms.set(slow_at, partial(self._make_way, message))

    def _make_way(self, message: AssistantMessage) -> None:
        """A slow tool may be waiting for another session, which needs a slot of its own."""
        if self._calling is message and self._calls_left:  # A slow disk is no reason.
            self._port.give_up_slot()

    async def _precheck(self, model: ModelInfo) -> None:
        """Wait for room only if the request would not fit. The provider has the last word."""
        compactor, config = self.compactor, self._agent.compaction
        budget = budget_for(model, self._agent)
        if (overhead := self._spec.overhead_tokens(model)) >= budget.window_tokens:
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
        if compactor.request_tokens(budget) <= limit:
            return
        await compactor.catch_up()
        tokens = compactor.request_tokens(budget)
        if tokens <= limit or (self._after_tools and self._squeeze(budget, tokens - limit)):
            return
        if compactor.may_try(tokens):
            try:
                await self._compact("threshold", budget, tokens)
            except CompactionError:
                return  # It has been reported, and the estimate may be wrong.

    async def _recover(self, overflow: ModelError) -> None:
        compactor, agent = self.compactor, self._agent
        if self._is_smaller_fallback(self.model):
            self._fallback_overflows += 1
            return
        if await compactor.catch_up():
            return
        budget = budget_for(self.model, agent)
        if overflow.limit_tokens and overflow.limit_tokens < budget.window_tokens:
            budget = Budget.of(overflow.limit_tokens, agent.compaction)
        counted = overflow.input_tokens or overflow.attempted_tokens
        tokens = counted or max(compactor.request_tokens(budget), budget.trigger_tokens + 1)
        try:
            if not agent.compaction.enabled:
                raise CompactionError("Compaction is turned off.")
            await self._compact("overflow", budget, tokens)
        except CompactionError as error:
            if not self._squeeze(budget, max(tokens - budget.trigger_tokens, 1)):
                raise _guidance(error) from error

    async def _compact(self, reason: Reason, budget: Budget, tokens: int) -> None:
        await self.compactor.compact_now(reason, budget, tokens)
        if not self._after_tools and self._run.record.entry_id not in self._port.context.recent_ids:
            self._session.publish(Notice(self._session.key, _TOO_LONG))

    def _squeeze(self, budget: Budget, excess_tokens: int) -> bool:
        """Shorten tool results in this turn's requests, if that frees this much more."""
        excess_tokens += self.compactor.squeezed_tokens
        messages = fit_results(self._port.context.messages, budget)
        if enough := squeeze_results(messages, excess_tokens) is not None:
            self.compactor.squeezed_tokens = excess_tokens
        return enough


def _guidance(cause: Exception) -> RunFailedError:
    return RunFailedError(
        "overflow",
        "The conversation does not fit the model's context window. Send the message again, "
        f"or use /compact, or /new to start afresh. {cause}",
    )
