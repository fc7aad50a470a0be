"""Letters that stop a session's work. A caller's abort always wins."""

from collections.abc import Sequence
from functools import partial

from turnkeeper.runtime.endings import end_runs
from turnkeeper.runtime.outcomes import closing_message, row_after
from turnkeeper.runtime.run import LiveRun
from turnkeeper.runtime.state import SessionState
from turnkeeper.sessions import keys
from turnkeeper.storage.runs import Outcome


async def abort(state: SessionState, run_id: str | None = None) -> list[str]:
    """End one run, or else all runs and any housekeeping. Returns the ids of those that ended."""
    if run_id is None:
        stop_chore(state)
    return await abort_runs(state, [run for run in state.unended if run_id in (None, run.id)])


async def abort_runs(state: SessionState, runs: Sequence[LiveRun]) -> list[str]:
    turn, row, closing = state.turn, None, None
    if turn and any(run in turn.runs for run in runs):
        turn.scope.cancel()  # Should the commit fail, the turn itself keeps trying to end so.
        stop_chore(state)
        runs = [run for run in state.unended if run in runs or run in turn.runs]
    now = state.clock.now_ms()
    outcomes = {run: Outcome("aborted", ended_at=now) for run in runs}
    if turn and turn.run in outcomes:
        outcome = Outcome("aborted", turn.run.text, started_at=turn.started_at, ended_at=now)
        outcomes[turn.run] = outcome
        closing = closing_message(outcome, state.row) if outcome.text else None
        row = state.row and row_after(state.row, turn.runs[-1].record, outcome)
    if outcomes:
        await end_runs(state, outcomes, closing, row)
    return [run.id for run in outcomes]


def stop_chore(state: SessionState) -> None:
    if state.chore:
        state.chore.dismiss()
        state.chore = None


async def notice_edits(state: SessionState) -> None:
    """If the row was deleted or pointed elsewhere by hand, its runs end; its transcript stays."""
    await state.storage.refresh(keys.agent_of(state.key))
    row = state.row
    if state.open:
        place = partial(state.storage.located, state.key)
        if row and place(row).session_file == place(state.open[0]).session_file:
            return
    elif row or not state.queue:
        return
    await abort(state)
    await state.close_transcript()
