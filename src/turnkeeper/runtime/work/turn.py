"""The child task that takes the first run of the queue to its outcome."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper.compaction.budget import budget_for
from turnkeeper.compaction.job import NothingToCompactError
from turnkeeper.compaction.pace import read_through
from turnkeeper.errors import ConfigError, RunAbortedError, RunFailedError, TurnkeeperError
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.work import Compact, FollowUp, Navigate
from turnkeeper.runtime.actor.outcomes import PAUSED, outcome_of
from turnkeeper.runtime.actor.ports import TurnPort
from turnkeeper.runtime.services.events import RunStarted
from turnkeeper.runtime.subjects import work_for
from turnkeeper.runtime.work.compactor import Compactor
from turnkeeper.runtime.work.follow_up import may_answer, tell_outcome
from turnkeeper.runtime.work.host import SessionTurnHost
from turnkeeper.runtime.work.navigation import navigate
from turnkeeper.runtime.work.parking import outlast_outages
from turnkeeper.runtime.work.setup import prepare_turn
from turnkeeper.runtime.work.subagents import Delegation, while_parent_runs
from turnkeeper.sessions.alerts import was_sent
from turnkeeper.sessions.rows import Fallback, is_paused
from turnkeeper.transcript.background import is_heartbeat
from turnkeeper.transcript.context import resent_tokens
from turnkeeper.transcript.messages import AssistantMessage, Text
from turnkeeper.transcript.silence import TOKEN
from turnkeeper.turn.loop import TurnSpec
from turnkeeper.turn.spans import run_span

logger = logging.getLogger(__name__)

MAX_QUIET_WAITS = 20
"""In `collect` mode, a sender who never pauses is answered after this many waits."""


class _Result(msgspec.Struct, frozen=True):
    """The arguments of `TurnPort.finish`."""

    outcome: Outcome
    reply: AssistantMessage | None = None
    row_changes: Mapping[str, Any] | None = None
    afterwards: Callable[[], None] | None = None


async def take_turn(port: TurnPort) -> None:
    """Work until the run has ended, or until the actor dismisses this task."""
    session, run = port.session, port.run
    work_for(session.key, run.id)
    try:
        if run.request.respond:
            with run_span(session.key, session.agent_id, run.id, run.request) as end:
                result = await _work_until_stopped(port)
                end(result.outcome)
        else:
            result = await _work_until_stopped(port)
        await port.finish(result.outcome, result.reply, result.row_changes, result.afterwards)
    except Exception as error:
        if not isinstance(error, TurnkeeperError):
            logger.exception("A turn of %s failed", session.key)
        elif not port.turn.dismissed:
            logger.info("Run %r of %s failed: %s", run.id, session.key, error)
        await port.fail(error)


async def _work_until_stopped(port: TurnPort) -> _Result:
    """Raises `RunAbortedError` if the turn is dismissed, and `RunFailedError` at its time limit."""
    turn, run, result = port.turn, port.run, None
    with port.scope:
        work = partial(_work, port)
        result = await (while_parent_runs(port, work) if run.request.parents else work())
    if turn.dismissed:
        raise RunAbortedError
    if turn.was_paused:
        return _Result(Outcome("silence", stop_reason=PAUSED, usage=turn.progress.usage))
    if result:
        return result
    waiting = f" It was waiting for a model. {run.parked.reason}" if run.parked else ""
    raise RunFailedError("timeout", f"The turn was stopped after {_seconds(port):g} s.{waiting}")


def _seconds(port: TurnPort) -> float:
    """The turn's time limit, which counts from when it gets its slot."""
    return port.run.request.timeout_seconds or port.session.agent.timeout_seconds


async def _work(port: TurnPort) -> _Result:
    if await port.session.services.quarantine.wait_for_suspects(port.run):
        await port.isolate()
    for _ in range(MAX_QUIET_WAITS):
        if (seconds := port.seconds_until_quiet()) <= 0:
            break
        await trio.sleep(seconds)
    seconds = _seconds(port)
    try:
        await port.turn.slot.take()
        port.scope.deadline = trio.current_time() + seconds
        if recovered := await port.begin():
            return _Result(recovered)
        match port.run.work:
            case Compact():
                return _Result(await _compact(port))
            case Navigate() as work:
                return _Result(await navigate(port, work))
            case FollowUp():
                return await _answer(port)
            case _ if port.run.request.respond and not is_paused(port.session.row):
                return await _answer(port)
            case _:
                return await _only_listen(port)
    finally:
        port.turn.slot.give_back()


async def _answer(port: TurnPort) -> _Result:
    session, run = port.session, port.run
    spec, delegation = await _prepare(port), Delegation(port)
    host = SessionTurnHost(port, spec := delegation.bind(spec))
    session_id = session.row_or_new().session_id
    session.publish(RunStarted(session.key, run.id, session_id, run.request.origin))
    if isinstance(run.work, FollowUp):
        if not await tell_outcome(port, host, delegation, run.work):
            return _Result(Outcome("aborted"))
        if not may_answer(port):
            return _Result(_unanswered(port))
    if port.turn.progress.messages:
        await host.resume_calls()
    reply = await outlast_outages(port, spec.models, host.answer)
    if is_heartbeat(run.id) and _repeats_an_alert(port):
        # It is stored as silence, so that recovery and the context both take it for that.
        reply = port.turn.progress.messages[-1] = replace(reply, content=(Text(TOKEN),))
    outcome = outcome_of(port.turn.progress, session.clock.new_id(), run.request)
    counted = reply.usage.prompt_tokens if reply.usage else 0
    prompt_tokens = counted or port.context.size(host.compactor.overhead_tokens).tokens
    first, last = spec.models[0].info.ref, host.model.ref
    measured = {
        "model_provider": reply.provider,
        "model": reply.model,
        "context_tokens": budget_for(host.model, session.agent).window_tokens,
        "total_tokens": prompt_tokens,
        "total_tokens_fresh": bool(counted),
        "used_tokens": prompt_tokens + resent_tokens(reply),
        "fallback": None if first == last else Fallback(first, last, host.fallback_cause),
    }
    return _Result(outcome, reply, measured, host.compactor.start_if_due)


def _repeats_an_alert(port: TurnPort) -> bool:
    session, text = port.session, port.turn.progress.reply(background=True)
    return was_sent(session.row_or_new(), port.run.request.route, text, session.clock.now_ms())


async def _only_listen(port: TurnPort) -> _Result:
    """A session that only listens outgrows its window too, and should not do so by much."""
    session, afterwards = port.session, None
    model = session.services.catalog.describe(session.agent, session.row_or_new().chosen_model)
    tokens = port.context.size().tokens
    if model and budget_for(model, session.agent).needs_compaction(tokens):
        with suppress(ConfigError):
            afterwards = Compactor(port, await _prepare(port)).start_if_due
    return _Result(_unanswered(port), None, {"used_tokens": tokens}, afterwards)


def _unanswered(port: TurnPort) -> Outcome:
    why = PAUSED if is_paused(port.session.row) else None
    return Outcome("silence", stop_reason=why, usage=port.turn.progress.usage)


async def _compact(port: TurnPort) -> Outcome:
    compactor = Compactor(port, await _prepare(port))
    await compactor.catch_up()
    try:
        tokens = compactor.request_tokens(compactor.budget)
        summary = await compactor.compact_now("manual", compactor.budget, tokens)
    except NothingToCompactError as error:
        return Outcome("reply", str(error))
    sizes = f"Compacted: {summary.tokens_before} → {summary.tokens_after} tokens."
    text = sizes if port.run.is_chat else summary.text
    return Outcome("reply", text, message_id=port.run.record.entry_id)


async def _prepare(port: TurnPort) -> TurnSpec:
    if port.context.is_new:
        await read_through(port.context)
    return await prepare_turn(port.session, port.run.id, port.run.request, lambda: port.context)
