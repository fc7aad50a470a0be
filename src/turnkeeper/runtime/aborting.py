"""Letters that stop a session's work. A caller's abort always wins."""

from collections.abc import Sequence
from contextlib import suppress

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.queue_policy import next_step
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.endings import end_runs
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.outcomes import closing_message, row_after


async def abort(state: SessionState, run_id: str | None = None) -> list[str]:
    """End one run, or else all runs and any housekeeping. Returns the ids of those that ended."""
    if run_id is None:
        state.stop_chore()
    return await abort_runs(state, [run for run in state.unended if run_id in (None, run.id)])


async def abort_runs(state: SessionState, runs: Sequence[LiveRun]) -> list[str]:
    turn, row, closing = state.turn, None, None
    if turn and any(run in turn.runs for run in runs):
        turn.scope.cancel()  # Should the commit fail, the turn itself keeps trying to end so.
        state.stop_chore()
        runs = [run for run in state.unended if run in runs or run in turn.runs]
    now = state.clock.now_ms()
    outcomes = {run: Outcome("aborted", ended_at=now) for run in runs}
    if turn and turn.run in outcomes:
        run, progress = turn.run, turn.progress
        outcome = Outcome(
            "aborted", run.text, usage=progress.usage, started_at=turn.started_at, ended_at=now
        )
        outcomes[turn.run] = outcome
        if run.record.kind == "message" and run.request.respond:  # It marks the request as stopped.
            closing = closing_message(outcome, state.row, progress.draft if run.text else "")
        row = state.row and row_after(state.row, turn.runs[-1].record, outcome)
    if outcomes:
        await end_runs(state, outcomes, closing, row)
        with suppress(TurnkeeperError):  # The actor tries again.
            await end_runs(state, {})  # Now the messages that were waiting can be stored.
    return [run.id for run in outcomes]


async def interrupt_if_asked(state: SessionState, run: LiveRun) -> None:
    settings = state.queue_settings(run)
    if settings.mode != "interrupt" or not state.turn or run in state.turn.runs:
        return
    if next_step(settings, state.turn.run.waiting, [run.waiting]).interrupt:
        earlier = [
            other for other in state.unended if other is not run and other.waiting.kin is not None
        ]
        try:
            await abort_runs(state, earlier)
        except TurnkeeperError:
            return  # The message is accepted all the same, and the cancelled turn ends itself.
