"""The child task that takes one run from the head of the queue to its outcome."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper.compaction.job import NothingToCompactError
from turnkeeper.compaction.pace import read_through
from turnkeeper.errors import (
    ConfigError,
    RunAbortedError,
    RunFailedError,
    SessionBusyError,
    TurnkeeperError,
)
from turnkeeper.runs.queue_policy import next_step
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.recovery import interrupted
from turnkeeper.runtime.aborting import abort, abort_runs
from turnkeeper.runtime.actor import summaries, transcripts
from turnkeeper.runtime.actor.state import ActiveTurn, SessionState
from turnkeeper.runtime.endings import end_runs, look_up_doubts, store_messages
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.outcomes import (
    closing_message,
    failure,
    outcome_of,
    row_after,
    stored_outcome,
    stored_progress,
)
from turnkeeper.runtime.services.events import RunStarted
from turnkeeper.runtime.subjects import work_for
from turnkeeper.runtime.work import setup
from turnkeeper.runtime.work.compactor import Housekeeper
from turnkeeper.runtime.work.host import Answerer
from turnkeeper.transcript.messages import AssistantMessage

logger = logging.getLogger(__name__)

MAX_QUIET_WAITS = 20
_RETRY_SECONDS = 1


class _Result(msgspec.Struct, frozen=True):
    outcome: Outcome
    reply: AssistantMessage | None = None
    answerer: Answerer | None = None
    keeper: Housekeeper | None = None


def start_next_turn(state: SessionState) -> None:
    if state.turn is None and (runs := state.unended):
        state.turn = ActiveTurn(runs[0])
        state.nursery.start_soon(_take_turn, state, state.turn)


async def _take_turn(state: SessionState, turn: ActiveTurn) -> None:
    work_for(state.key, turn.run.id)
    with turn.scope:
        try:
            result = await _work_when_admitted(state, turn)
            await state.write(turn, partial(_finish, state, turn, result))
        except Exception as error:
            if not isinstance(error, TurnkeeperError):
                logger.exception("A turn of %s failed", state.key)
            elif not turn.dismissed:
                logger.info("Run %r of %s failed: %s", turn.run.id, state.key, error)
            failed = _Result(failure(error, turn.progress.usage))
            await _insist(state, turn, partial(_finish, state, turn, failed))
    await _insist(state, turn, partial(abort_runs, state, turn.runs))


async def _insist(
    state: SessionState, turn: ActiveTurn, ending: Callable[[], Awaitable[object]]
) -> None:
    """A run has to have an outcome, however long the disk takes to accept one."""
    while not turn.dismissed:
        try:
            await state.ask(turn, ending)
        except TurnkeeperError:
            await trio.sleep(0 if turn.dismissed else _RETRY_SECONDS)


async def _work_when_admitted(state: SessionState, turn: ActiveTurn) -> _Result:
    run, admission = turn.run, state.services.admission
    if await admission.wait_for_suspects(run):
        await state.write(turn, partial(_mark_alone, state, turn))
    await _collect(state, turn)
    seconds = run.request.timeout_seconds or state.agent.timeout_seconds
    try:
        admission.slots.acquire_nowait()
    except trio.WouldBlock:
        await admission.slots.acquire()
    try:
        with trio.move_on_after(seconds):
            return await _work(state, turn)
    finally:
        admission.slots.release()
    raise RunFailedError("timeout", f"The turn was stopped after {seconds:g} s.")


async def _mark_alone(state: SessionState, turn: ActiveTurn) -> None:
    record = replace(turn.run.record, alone=True)
    await state.storage.commit(state.key, [record])
    turn.run.record = record


async def _collect(state: SessionState, turn: ActiveTurn) -> None:
    """In `collect` mode, wait for a quiet moment and take in what came meanwhile."""
    settings = state.queue_settings(turn.run)
    if settings.mode != "collect" or turn.run.in_doubt:
        return

    async def take_in() -> float | None:
        """Returns how long to wait for more, or `None` if the last wait brought nothing."""
        waiting = state.unended
        step = next_step(settings, None, [run.waiting for run in waiting])
        if waiting[: step.take] == turn.runs and turn.started_at:
            return None
        turn.runs, turn.started_at = waiting[: step.take], state.clock.now_ms()
        return min(max(step.not_before_ms - state.clock.now_ms(), 0), settings.debounce_ms) / 1000

    for _ in range(MAX_QUIET_WAITS):
        if (seconds := await state.ask(turn, take_in)) is None:
            return
        await trio.sleep(seconds)


async def _work(state: SessionState, turn: ActiveTurn) -> _Result:
    run = turn.run
    turn.started_at = state.clock.now_ms()
    if recovered := await state.write(turn, partial(_begin, state, turn)):
        return _Result(recovered)
    if not run.request.respond:
        return _Result(Outcome("silence"), keeper=await _keeper_if_full(state, run))
    if state.transcript.context.is_new:
        await read_through(state.transcript.context)
    briefed = await setup.brief(state, run)
    if run.record.kind == "compact":
        return _Result(await _compact(state, turn, Housekeeper(state, run, briefed)))
    state.publish(RunStarted(state.key, run.id, state.row_or_new().session_id, run.request.origin))
    answerer = Answerer(state, turn, briefed)
    reply = await answerer.answer()
    background = run.request.origin != "person"
    return _Result(
        outcome_of(turn.progress, state.clock.new_id(), background),
        reply,
        answerer,
        answerer.housekeeper,
    )


async def _keeper_if_full(state: SessionState, run: LiveRun) -> Housekeeper | None:
    """A session that only listens outgrows its window too, and should not do so by much."""
    model = state.services.catalog.describe(state.agent, state.row_or_new().chosen_model)
    tokens = state.transcript.context.size().tokens
    if model and setup.budget_for(model, state.agent).needs_compaction(tokens):
        with suppress(ConfigError):
            return Housekeeper(state, run, await setup.brief(state, run))
    return None


async def _begin(state: SessionState, turn: ActiveTurn) -> Outcome | None:
    """Take the lock and store the message. Returns the outcome, if a crash only hid it."""
    run = turn.run
    if state.row is None:  # It was deleted by hand while the runtime was down.
        await abort(state)
        raise RunAbortedError
    run.in_doubt |= run.stored  # Another letter has looked for its message, but not for a reply.
    if run.in_doubt:
        # Before any wait for the lock, so that runs which were stored together also fail together.
        tail = await look_up_doubts(state)
        turn.runs += [other for other in state.unended if other.stored and other not in turn.runs]
        if run.stored and run.record.kind == "compact":
            return Outcome("reply", "Compacted.", message_id=run.record.entry_id)
        if outcome := stored_outcome(tail, run.record, run.request.origin != "person"):
            turn.closed = True
            return outcome
        turn.progress = stored_progress(tail, run.record)
    if run.record.given_up:
        turn.closed = True
        for joined in turn.runs[1:]:  # They are not to blame, and get a turn of their own.
            joined.in_doubt = True
        turn.runs = [run]
        return interrupted(run.record.given_up, state.clock.now_ms())
    if not run.stored:
        await transcripts.reset_if_expired(state, run)
    await store_messages(state, state.queue[: state.queue.index(turn.runs[-1]) + 1], sync=False)
    return None


async def _compact(state: SessionState, turn: ActiveTurn, keeper: Housekeeper) -> Outcome:
    await keeper.catch_up()
    try:
        tokens = keeper.request_tokens(keeper.budget)
        summary = await keeper.compact_now("manual", keeper.budget, tokens)
    except NothingToCompactError as error:
        return Outcome("reply", str(error))
    text = f"Compacted: {summary.tokens_before} → {summary.tokens_after} tokens."
    return Outcome("reply", text, message_id=turn.run.record.entry_id)


async def _finish(state: SessionState, turn: ActiveTurn, result: _Result) -> None:
    if turn.scope.cancel_called:
        raise RunAbortedError
    run, now, row = turn.run, state.clock.now_ms(), state.row
    outcome = replace(result.outcome, started_at=turn.started_at, ended_at=now)
    outcomes = {run: outcome}
    for joined in turn.runs[1:]:
        covered = Outcome("silence", answered_by=run.id, ended_at=now)
        shared = replace(outcome, answered_by=run.id, usage=None)
        outcomes[joined] = covered if outcome.status in ("reply", "silence") else shared
    closing = result.reply
    if outcome.status == "error" and run.record.kind == "message":
        closing = (
            None if outcome.error_kind == SessionBusyError.kind else closing_message(outcome, row)
        )
    if row and run.record.kind == "message":
        row = row_after(row, turn.runs[-1].record, outcome, **_measurements(state, result))
    await end_runs(state, outcomes, closing, row, must_store=outcome.status != "error")
    await summaries.rotate_if_due(state)
    if result.keeper:
        result.keeper.after_turn()


def _measurements(state: SessionState, result: _Result) -> dict[str, Any]:
    if not (result.reply and result.answerer):
        return {}
    counted = result.reply.usage.prompt_tokens if result.reply.usage else 0
    overhead = result.answerer.housekeeper.overhead_tokens
    return {
        "model_provider": result.reply.provider,
        "model": result.reply.model,
        "context_tokens": setup.budget_for(result.answerer.model, state.agent).window_tokens,
        "total_tokens": counted or state.transcript.context.size(overhead).tokens,
        "total_tokens_fresh": bool(counted),
    }
