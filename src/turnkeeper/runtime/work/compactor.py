"""Memory flush, then summary: on a snapshot, in a task beside later turns."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import trio
from msgspec.structs import replace

from turnkeeper import tracing
from turnkeeper.compaction.budget import Budget, budget_for, total_tokens
from turnkeeper.compaction.compact import compact
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.flush import flush_due, run_flush
from turnkeeper.compaction.job import Job, NothingToCompactError, Reason, Summary
from turnkeeper.compaction.notes import APPEND_TOOL
from turnkeeper.errors import CompactionError, ConfigError, RunAbortedError, TurnkeeperError
from turnkeeper.models.model import Model, ModelInfo
from turnkeeper.plugins.registry import Purpose
from turnkeeper.runs.work import Compact
from turnkeeper.runtime.actor.ports import CompactionPort, TurnPort
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.services.events import CompactionEnded, CompactionStarted, Notice
from turnkeeper.runtime.subjects import work_for
from turnkeeper.runtime.work import setup
from turnkeeper.tasks import Answer
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.recall import TOOL_NAME as RECALL_TOOL
from turnkeeper.turn.loop import TurnSpec
from turnkeeper.turn.spans import compaction_span

logger = logging.getLogger(__name__)

RETRY_SECONDS = 600
_CANCELLED = "It was cancelled."


class Compactor:
    """Keeps a session's context within its window, with the models and prompt of one turn."""

    def __init__(self, port: TurnPort, spec: TurnSpec) -> None:
        self._port, self._session, self._run, self._spec = port, port.session, port.run, spec
        self._compactions, self._agent = port.compactions, port.session.agent
        self._config = self._agent.compaction
        self._models = _session_models(port.session, port.run.request.model)
        self._span = tracing.traceparent()  # The actor, which starts a compaction, is outside it.
        self.squeezed_tokens = 0
        """What this turn's requests leave out of tool results, and so providers do not count."""

    @property
    def model(self) -> ModelInfo:
        return self._models[0].info

    @property
    def budget(self) -> Budget:
        return budget_for(self.model, self._agent)

    @property
    def overhead_tokens(self) -> int:
        return self._spec.overhead_tokens(self.model)

    def request_tokens(self, budget: Budget) -> int:
        """The size of the next request, in which oversized tool results are shortened."""
        context = self._port.context
        size = context.size()
        tokens = size.tokens if size.counted else size.tokens + self.overhead_tokens
        if budget.needs_compaction(tokens):
            fitted = total_tokens(fit_results(context.messages, budget))
            if spared := total_tokens(context.messages) - fitted:
                return max(tokens - spared, self.overhead_tokens + fitted)
        return tokens

    def may_try(self, tokens: int) -> bool:
        """A summary that failed is not tried again on much the same input at every turn."""
        if not (failed := self._compactions.last_failure):
            return self._config.enabled
        grown = tokens - failed.context_tokens >= self.budget.reserve_tokens // 4
        return self._config.enabled and (grown or trio.current_time() > failed.at + RETRY_SECONDS)

    def start_if_due(self) -> None:
        """Start whatever is due, for nobody to wait for. Only a step of the actor may call this."""
        compactions, budget, config = self._compactions, self.budget, self._config
        size = compactions.transcript_bytes
        is_stopping = self._session.services.stopping
        if compactions.under_way or is_stopping or not config.enabled or size is None:
            return
        tokens = self.request_tokens(budget) + 2 * self.squeezed_tokens
        byte_limit = config.truncate_after_compaction and config.max_active_transcript_bytes
        reason: Reason | None = None
        if budget.needs_compaction(tokens):
            reason = "threshold"
        elif byte_limit and size >= max(byte_limit, 2 * compactions.rotated_bytes):
            reason = "bytes"
        if reason and not self.may_try(tokens):
            reason = None
        if reason or self._flush_due(budget, tokens, compacting=False):
            self._start(reason, budget, tokens, waited_for=False)

    async def catch_up(self) -> bool:
        """Wait for the compaction that is under way. Returns whether it stored a summary."""
        before = self._port.context.summary
        while compaction := self._compactions.under_way:
            await compaction.finished.wait()
        await self._reload()
        return self._port.context.summary != before

    async def compact_now(self, reason: Reason, budget: Budget, tokens: int) -> Summary:
        """For a turn that cannot go on otherwise. Raises `CompactionError`."""

        async def start() -> Answer[Summary]:
            return self._start(reason, budget, tokens, waited_for=True)

        summary = await (await self._port.ask(start)).wait()
        self.squeezed_tokens = 0
        await self._reload()
        return summary

    async def _reload(self) -> None:
        """The compaction may have rotated the transcript."""
        if self._compactions.transcript_bytes is None:
            await self._port.lock()

    def _start(
        self, reason: Reason | None, budget: Budget, tokens: int, waited_for: bool
    ) -> Answer[Summary]:
        session, context, answer = self._session, self._port.context, Answer[Summary]()
        flush = reason != "manual" and self._flush_due(budget, tokens, compacting=bool(reason))

        async def work(port: CompactionPort) -> None:
            work_for(session.key, self._run.id)
            summary, flushed, error = None, False, None
            try:
                with (
                    port.scope,
                    compaction_span(self._spec.context, reason, tokens, self._span) as end,
                ):
                    flushed = flush and await self._flush(port, context)
                    if reason:
                        job = await self._job(reason, context, budget, tokens, waited_for)
                        summary = await self._summarise(port, job)
                        end(summary.tokens_after)
            except Exception as raised:
                if not isinstance(error := raised, TurnkeeperError):
                    logger.exception("A compaction failed in %s", session.key)
            # Turns beside a flush may have crossed the threshold.
            look_again = self.start_if_due if flushed and not reason else None
            is_fault = error and not isinstance(error, NothingToCompactError | RunAbortedError)
            await port.end(tokens if error else None, look_again, str(error) if is_fault else None)
            if summary:
                answer.give(summary)
            answer.fail(error or CompactionError("The compaction was cancelled."))

        self._compactions.start(work)
        return answer

    def _flush_due(self, budget: Budget, tokens: int, *, compacting: bool) -> bool:
        session, row = self._session, self._session.row_or_new()
        return (
            flush_due(
                self._config,
                budget,
                context_tokens=tokens,
                transcript_bytes=self._compactions.transcript_bytes or 0,
                compaction_count=row.compaction_count or 0,
                flushed_at_count=row.memory_flush_compaction_count,
                failures=row.memory_flush_failure_count or 0,
                compacting=compacting,
            )
            and self._run.request.origin != "heartbeat"
            and session.agent.sandbox.workspace_access == "rw"
            and setup.allows(session, APPEND_TOOL)
            and bool(self._config.memory_flush.model or self.model.supports_tools)
        )

    async def _flush(self, port: CompactionPort, context: Context) -> bool:
        """Returns whether it succeeded. A flush that fails is counted, and holds up nothing."""
        session = self._session
        try:
            spec = replace(self._spec, models=self._on(self._config.memory_flush.model, "flush"))
            notes, today = setup.notes_of(session), setup.today(session)
            succeeded = await run_flush(spec, context, self._config, notes, today)
        except TurnkeeperError as error:
            logger.warning("The memory flush of %s failed: %s", session.key, error)
            succeeded = False
        await port.record_flush(succeeded)
        return succeeded

    def _on(self, exact_model: str | None, purpose: Purpose) -> Sequence[Model]:
        services, agent = self._session.services, self._session.agent
        models = [services.catalog.resolve(exact_model, agent)] if exact_model else self._models
        return setup.callable_models(
            self._session, self._run.request, models, self._spec.context, purpose
        )

    async def _job(
        self, reason: Reason, context: Context, budget: Budget, tokens: int, waited_for: bool
    ) -> Job:
        session = self._session
        sections = self._config.post_compaction_sections
        files = await setup.workspace_files(session) if sections else {}
        recalls = any(tool.name == RECALL_TOOL for tool in self._spec.tools)
        return Job(
            session_key=session.key,
            context=context,
            budget=budget,
            config=self._config,
            reason=reason,
            models=self._on(self._config.model, "summary"),
            overhead_tokens=self.overhead_tokens,
            tokens_before=tokens,
            focus=work.focus if isinstance(work := self._run.work, Compact) else None,
            agents_md=files.get("AGENTS.md", ""),
            mid_turn=waited_for and reason != "manual",
            recall_tool=RECALL_TOOL if recalls and self.model.supports_tools else None,
            plugins=session.services.plugins,
            waits=await session.storage.waits.cancellable(session.key),
            finished=session.services.unfinished_summaries.of(session.key),
        )

    async def _summarise(self, port: CompactionPort, job: Job) -> Summary:
        session, run, problem = self._session, self._run, _CANCELLED
        self._tell_start(job)
        try:
            summary = await compact(job)
            entry_id = run.record.entry_id if job.reason == "manual" else session.clock.new_id()
            summary = await port.store_summary(job, summary, entry_id)
        except TurnkeeperError as error:
            problem = problem if isinstance(error, RunAbortedError) else str(error)
            has_nothing_new = isinstance(error, NothingToCompactError) and job.context.compaction
            if job.reason == "bytes" and has_nothing_new:  # The file alone is too large.
                await port.rotate()
            raise
        else:
            problem = ""
        finally:
            retries = job.mid_turn and not problem
            session.services.statistics.compactions[job.reason, "failed" if problem else "ok"] += 1
            session.publish(
                CompactionEnded(session.key, run.id, job.reason, problem or None, retries)
            )
            self._tell_end(job, problem)
        port.start_soon(partial(self._afterwards, job, summary))
        return summary

    async def _afterwards(self, job: Job, summary: Summary) -> None:
        session = self._session
        await session.services.plugins.after_compaction(summary.as_result(job))
        try:
            if job.recall_tool and session.row:
                await session.storage.prepare_search(session.key, session.row)
        except Exception as error:  # The next search catches up by itself.
            is_bug = not isinstance(error, TurnkeeperError)
            logger.warning(
                "Could not index the past of %s: %s", session.key, error, exc_info=is_bug
            )

    def _tell_start(self, job: Job) -> None:
        session = self._session
        session.publish(CompactionStarted(session.key, self._run.id, job.reason))
        if job.reason != "manual":
            logger.info("embedded run auto-compaction start: %s (%s)", session.key, job.reason)
            if self._config.notify_user:
                session.publish(Notice(session.key, "🧹 Summarising the earlier conversation…"))

    def _tell_end(self, job: Job, problem: str) -> None:
        session, row = self._session, self._session.row_or_new()
        if job.reason == "manual":
            return
        if problem:
            level = logging.INFO if problem == _CANCELLED else logging.WARNING
            logger.log(level, "%s was not compacted. %s", session.key, problem)
            if self._config.notify_user:
                session.publish(Notice(session.key, "🧹 No summary was made; nothing has changed."))
            return
        logger.info("embedded run auto-compaction complete: %s", session.key)
        if (
            self._config.notify_user
            or (row.verbose_level or session.agent.verbose_default) != "off"
        ):
            line = f"🧹 Auto-compaction complete (count {row.compaction_count})."
            session.publish(Notice(session.key, line))


def _session_models(session: SessionView, run_model: str | None) -> Sequence[Model]:
    """One run's model does not decide what the session keeps, unless the session has no other."""
    catalog, agent = session.services.catalog, session.agent
    with suppress(ConfigError):
        return catalog.chain(agent, session.row_or_new().chosen_model)
    return catalog.chain(agent, run_model)
