"""Keeping an actor in step with what others do: an editor of the store, or another runtime.

An actor that does not own its session holds the session's runs only to watch them.
"""

from functools import partial

from msgspec.structs import replace

from turnkeeper.errors import SessionBusyError, TurnkeeperError
from turnkeeper.runs import recovery
from turnkeeper.runs.record import Outcome, Request, RunRecord
from turnkeeper.runtime.aborting import abort, abort_runs, interrupt_if_asked
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.endings import announce, end_runs
from turnkeeper.runtime.handles.run import LiveRun, new_record
from turnkeeper.runtime.outcomes import stop_outcome
from turnkeeper.runtime.services.events import RunEnded
from turnkeeper.storage.ownership import Standing


async def keep_in_step(state: SessionState) -> None:
    """This comes before every caller's letter, and whenever storage says that we are behind."""
    standing = await state.ownership.enter(state.key)
    if standing:
        try:
            await _take_in(state, standing)
        except TurnkeeperError:
            state.ownership.forget(state.key)  # So that all of it is told again.
            raise
    if not state.is_owner:
        return
    if _row_has_left(state):
        if not (standing and standing.claimed):  # It was edited by hand, under its runs.
            await abort(state)
            await end_runs(state, {})
        await state.close_transcript()
        for run in state.queue:  # What is still owed may go to a new row's transcript.
            run.in_doubt, run.stored = True, False
    for run in state.unended:
        if run.record.kind == "abort":
            await _obey_abort(state, run)
    if standing and state.unended:
        await interrupt_if_asked(state, state.unended[-1])


def is_out_of_step(state: SessionState) -> bool:
    return state.ownership.is_behind(state.key) or (
        state.is_owner and any(run.record.kind == "abort" for run in state.unended)
    )


async def ask_owner_to_abort(
    state: SessionState, run_id: str | None = None, record: RunRecord | None = None
) -> LiveRun:
    """The request queues like a message, so it is obeyed even if the owner dies first."""
    record = record or new_record(state.key, Request(text=""), None, state.clock)
    record = replace(record, kind="abort", argument=run_id)
    earlier = await state.storage.accept(record)
    state.queue.append(run := LiveRun(earlier or record))
    return run


async def become_owner(state: SessionState, *, aborting: bool) -> None:
    """Wait, in the actor's own loop, for the owner to have nothing left to do."""

    async def attempt() -> None:
        await keep_in_step(state)
        if state.is_owner:
            return
        if aborting and not any(run.record.kind == "abort" for run in state.unended):
            await ask_owner_to_abort(state)
        raise SessionBusyError("The session is busy: another gateway is at work on it.", None)

    if not state.is_owner:
        await state.when_unlocked(attempt)


def hear_of_end(state: SessionState, run: LiveRun, outcome: Outcome) -> None:
    """Another runtime has ended a run that we were watching."""
    if not run.ended.given:
        run.record = replace(run.record, outcome=outcome)
        run.end(outcome)
        if run.is_chat:
            state.services.events.repeat(RunEnded(state.key, run.id, outcome, run.request.origin))


async def _take_in(state: SessionState, standing: Standing) -> None:
    told = [run.record for run in state.queue] if standing.runs is None else standing.runs
    records = told
    known = {run.id: run for run in state.queue}
    carries_on = state.is_owner and not standing.claimed
    if not carries_on:
        state.forget_work()
    if standing.inherited and records:
        records = recovery.recovered(records, state.services.config.agents, state.clock.now_ms())
    queue = []
    for record in records:
        run = known.pop(record.run_id, None) or LiveRun(record)
        if not carries_on:
            run.in_doubt, run.stored = True, False
        queue.append(run)
    if standing.inherited and records:
        await state.storage.commit(state.key, records)
    for run in known.values():
        if not run.ended.given:
            ended = await state.storage.find_run(state.key, run.id)
            gone = Outcome("aborted", ended_at=state.clock.now_ms())  # Its session was erased.
            hear_of_end(state, run, (ended and ended.outcome) or gone)
    for run, record, before in zip(queue, records, told, strict=True):
        if before.outcome:
            hear_of_end(state, run, before.outcome)
        run.record = record
        if record.outcome and not before.outcome:  # Recovery has given up on it.
            announce(state, run, record.outcome)
    state.queue = queue
    if standing.inherited:
        state.services.admission.quarantine([r for r in queue if recovery.is_suspect(r.record)])


def _row_has_left(state: SessionState) -> bool:
    """Whether the row is gone, or names another transcript than the open one."""
    row = state.row
    if state.open is None:
        return row is None and any(run.record.kind != "abort" for run in state.queue)
    place = partial(state.storage.located, state.key)
    return row is None or place(row).session_file != place(state.open[0]).session_file


async def _obey_abort(state: SessionState, order: LiveRun) -> None:
    target = order.record.argument
    earlier = state.unended[: state.unended.index(order)]
    runs = [run for run in earlier if target in (None, run.id) and run.record.kind != "abort"]
    if target is None:
        state.stop_chore()
    stopped = await abort_runs(state, runs)
    await end_runs(state, {order: replace(stop_outcome(stopped), ended_at=state.clock.now_ms())})
