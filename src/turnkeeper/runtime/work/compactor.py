"""Memory flush, then summary: on a snapshot, in a task beside later turns."""

import logging
from contextlib import suppress
from functools import partial

import trio
from msgspec.structs import replace

from turnkeeper.compaction.budget import Budget, total_tokens
from turnkeeper.compaction.compact import compact
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.flush import flush_due, run_flush
from turnkeeper.compaction.job import Job, NothingToCompactError, Reason, Summary
from turnkeeper.compaction.notes import APPEND_TOOL
from turnkeeper.errors import CompactionError, ConfigError, RunAbortedError, TurnkeeperError
from turnkeeper.models.model import ModelInfo
from turnkeeper.plugins.registry import Purpose
from turnkeeper.runtime.actor import summaries
from turnkeeper.runtime.actor.state import Chore, SessionState
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.events import CompactionEnded, CompactionStarted, Notice
from turnkeeper.runtime.services.model_hooks import metered
from turnkeeper.runtime.subjects import work_for
from turnkeeper.runtime.work import setup
from turnkeeper.tasks import Answer
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.recall import TOOL_NAME as RECALL_TOOL
from turnkeeper.turn.loop import Turn

logger = logging.getLogger(__name__)

RETRY_SECONDS = 600
_CANCELLED = "It was cancelled."


class Housekeeper:
    """Keeps a session's context within its window, with the models and prompt of one turn."""

    def __init__(self, state: SessionState, run: LiveRun, turn: Turn) -> None:
        if run.request.model:  # One run's model does not decide what the session keeps.
            with suppress(ConfigError):
                chain = state.services.catalog.chain(state.agent, state.row_or_new().chosen_model)
                turn = replace(turn, models=chain)
        self._state, self._run, self._turn = state, run, turn
        self._config = state.agent.compaction
        self.squeezed_tokens = 0
        """What this turn's requests leave out of tool results, and so providers do not count."""

    @property
    def model(self) -> ModelInfo:
        return self._turn.models[0].info

    @property
    def budget(self) -> Budget:
        return setup.budget_for(self.model, self._state.agent)

    @property
    def overhead_tokens(self) -> int:
        return self._turn.overhead_tokens(self.model)

    def request_tokens(self, budget: Budget) -> int:
        """The size of the next request, in which oversized tool results are shortened."""
        context = self._state.transcript.context
        tokens = context.size(self.overhead_tokens).tokens
        if budget.needs_compaction(tokens):
            fitted = total_tokens(fit_results(context.messages, budget))
            if spared := total_tokens(context.messages) - fitted:
                return max(tokens - spared, self.overhead_tokens + fitted)
        return tokens

    def may_try(self, tokens: int) -> bool:
        """A summary that failed is not tried again on much the same input at every turn."""
        if not self._state.summary_failed_at:
            return self._config.enabled
        failed_tokens, failed_at = self._state.summary_failed_at
        grown = tokens - failed_tokens >= self.budget.reserve_tokens // 4
        return self._config.enabled and (grown or trio.current_time() > failed_at + RETRY_SECONDS)

    def after_turn(self) -> None:
        """Start whatever is due, for nobody to wait for. Call it from a letter."""
        state, budget, config = self._state, self.budget, self._config
        if state.chore or state.services.stopping or not config.enabled or not state.open:
            return
        tokens = self.request_tokens(budget) + 2 * self.squeezed_tokens
        size = state.transcript.size_bytes
        byte_limit = config.truncate_after_compaction and config.max_active_transcript_bytes
        reason: Reason | None = None
        if budget.needs_compaction(tokens):
            reason = "threshold"
        elif byte_limit and size >= max(byte_limit, 2 * state.rotated_bytes):
            reason = "bytes"
        if reason and not self.may_try(tokens):
            reason = None
        if reason or self._flush_due(budget, tokens, compacting=False):
            self._start(reason, budget, tokens, waited_for=False)

    async def catch_up(self) -> bool:
        """Wait for the housekeeping that is under way. Returns whether it compacted."""
        before = self._state.transcript.context.summary
        while chore := self._state.chore:
            await chore.finished.wait()
        await self._reload()
        return self._state.transcript.context.summary != before

    async def compact_now(self, reason: Reason, budget: Budget, tokens: int) -> Summary:
        """For a turn that cannot go on otherwise. Raises `CompactionError`."""
        await trio.lowlevel.checkpoint()
        summary = await self._start(reason, budget, tokens, waited_for=True).wait()
        self.squeezed_tokens = 0
        await self._reload()
        return summary

    async def _reload(self) -> None:
        """Housekeeping may have rotated the transcript."""
        state = self._state
        if state.turn and state.open is None:
            await state.write(state.turn, lambda: state.transcript.lock())

    def _start(
        self, reason: Reason | None, budget: Budget, tokens: int, waited_for: bool
    ) -> Answer[Summary]:
        state, answer = self._state, Answer[Summary]()
        state.chore = chore = Chore()
        context = state.transcript.context
        flush = reason != "manual" and self._flush_due(budget, tokens, compacting=bool(reason))

        async def work() -> None:
            work_for(state.key, self._run.id)
            try:
                with chore.scope:
                    if flush:
                        await self._flush(chore, context)
                    if reason:
                        job = await self._job(reason, context, budget, tokens, waited_for)
                        answer.give(await self._summarise(chore, job))
            except Exception as error:
                if not isinstance(error, TurnkeeperError):
                    logger.exception("Housekeeping failed in %s", state.key)
                answer.fail(error)
                if not chore.dismissed:
                    state.summary_failed_at = (tokens, trio.current_time())
            finally:
                answer.fail(CompactionError("The compaction was cancelled."))
                if state.chore is chore:
                    state.chore = None
                chore.finished.set()
            if not chore.dismissed and not state.turn and not reason and not flush_failed():
                self.after_turn()  # Turns beside the flush may have crossed the threshold.
            state.mailbox.nudge()

        def flush_failed() -> bool:
            return bool(state.row and state.row.memory_flush_failure_count)

        state.nursery.start_soon(work)
        return answer

    def _flush_due(self, budget: Budget, tokens: int, *, compacting: bool) -> bool:
        state, row = self._state, self._state.row_or_new()
        return (
            flush_due(
                self._config,
                budget,
                context_tokens=tokens,
                transcript_bytes=state.transcript.size_bytes,
                compaction_count=row.compaction_count or 0,
                flushed_at_count=row.memory_flush_compaction_count,
                failures=row.memory_flush_failure_count or 0,
                compacting=compacting,
            )
            and self._run.request.origin != "heartbeat"
            and state.agent.sandbox.workspace_access == "rw"
            and setup.allows(state, APPEND_TOOL)
            and bool(self._config.memory_flush.model or self.model.supports_tools)
        )

    async def _flush(self, chore: Chore, context: Context) -> None:
        """A flush that fails is counted, and holds up nothing."""
        state = self._state
        try:
            turn = self._on(self._config.memory_flush.model, "flush")
            notes, today = setup.notes_of(state), setup.today(state)
            succeeded = await run_flush(turn, context, self._config, notes, today)
        except TurnkeeperError as error:
            logger.warning("The memory flush of %s failed: %s", state.key, error)
            succeeded = False
        await state.write(chore, partial(summaries.record_flush, state, succeeded))

    def _on(self, exact_model: str | None, purpose: Purpose) -> Turn:
        services, turn = self._state.services, self._turn
        exact = [services.catalog.resolve(exact_model, self._state.agent)] if exact_model else None
        models = metered(exact or turn.models, services.plugins, turn.context, purpose)
        return replace(turn, models=models)

    async def _job(
        self, reason: Reason, context: Context, budget: Budget, tokens: int, waited_for: bool
    ) -> Job:
        state, turn = self._state, self._turn
        sections = self._config.post_compaction_sections
        files = await setup.workspace_files(state) if sections else {}
        recalls = any(tool.name == RECALL_TOOL for tool in turn.tools)
        return Job(
            session_key=state.key,
            context=context,
            budget=budget,
            config=self._config,
            reason=reason,
            models=self._on(self._config.model, "summary").models,
            overhead_tokens=self.overhead_tokens,
            tokens_before=tokens,
            focus=self._run.record.argument,
            agents_md=files.get("AGENTS.md", ""),
            mid_turn=waited_for and reason != "manual",
            recall_tool=RECALL_TOOL if recalls and turn.models[0].info.supports_tools else None,
            plugins=state.services.plugins,
        )

    async def _summarise(self, chore: Chore, job: Job) -> Summary:
        state, run, problem = self._state, self._run, _CANCELLED
        self._tell_start(job)
        try:
            summary = await self._splice(chore, job, await compact(job))
        except TurnkeeperError as error:
            problem = problem if isinstance(error, RunAbortedError) else str(error)
            if job.reason == "bytes" and isinstance(error, NothingToCompactError):
                state.rotation_due = bool(job.context.compaction)  # The file alone is too large.
                await state.ask(chore, partial(summaries.rotate_if_due, state))
            raise
        else:
            problem = ""
        finally:
            retries = job.mid_turn and not problem
            state.services.statistics.compactions[job.reason, "failed" if problem else "ok"] += 1
            state.publish(CompactionEnded(state.key, run.id, job.reason, problem or None, retries))
            self._tell_end(job, problem)
        state.nursery.start_soon(self._afterwards, job, summary)
        return summary

    async def _afterwards(self, job: Job, summary: Summary) -> None:
        state = self._state
        await state.services.plugins.after_compaction(job, summary)
        try:
            if job.recall_tool and state.row:
                await state.storage.prepare_search(state.key, state.row)
        except Exception as error:  # The next search catches up by itself.
            is_bug = not isinstance(error, TurnkeeperError)
            logger.warning("Could not index the past of %s: %s", state.key, error, exc_info=is_bug)

    async def _splice(self, chore: Chore, job: Job, summary: Summary) -> Summary:
        state = self._state
        entry_id = self._run.record.entry_id if job.reason == "manual" else state.clock.new_id()
        chore.has_summary = True

        async def step() -> Summary | None:
            if stored := await summaries.splice(state, job, summary, entry_id):
                state.chore = None  # It is done, so the rotation has nothing to cancel.
                await summaries.rotate_if_due(state)
            return stored

        while not (stored := await state.write(chore, step)):
            if state.turn:
                await state.turn.between_calls.wait()
        return stored

    def _tell_start(self, job: Job) -> None:
        state = self._state
        state.publish(CompactionStarted(state.key, self._run.id, job.reason))
        if job.reason != "manual":
            logger.info("embedded run auto-compaction start: %s (%s)", state.key, job.reason)
            if self._config.notify_user:
                state.publish(Notice(state.key, "🧹 Summarising the earlier conversation…"))

    def _tell_end(self, job: Job, problem: str) -> None:
        state, row = self._state, self._state.row_or_new()
        if job.reason == "manual":
            return
        if problem:
            level = logging.INFO if problem == _CANCELLED else logging.WARNING
            logger.log(level, "%s was not compacted. %s", state.key, problem)
            if self._config.notify_user:
                state.publish(Notice(state.key, "🧹 No summary was made; nothing has changed."))
            return
        logger.info("embedded run auto-compaction complete: %s", state.key)
        if self._config.notify_user or (row.verbose_level or state.agent.verbose_default) != "off":
            line = f"🧹 Auto-compaction complete (count {row.compaction_count})."
            state.publish(Notice(state.key, line))
