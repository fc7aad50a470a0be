"""What becomes of the runs that a crash left without an outcome. All of this is pure."""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.sessions.keys import agent_of

MAX_AGE_MS = 24 * 3600 * 1000
SUSPECT_AFTER_INTERRUPTIONS = 2


def recovered(runs: Sequence[RunRecord], agent_ids: Container[str], now_ms: int) -> list[RunRecord]:
    """One session's runs, in order. Only the first that has not ended can have been running."""
    head = next((run for run in runs if run.outcome is None), None)
    return [_recovered(run, run is head, agent_ids, now_ms) for run in runs]


def is_suspect(run: RunRecord) -> bool:
    return not (run.outcome or run.given_up) and run.interruptions >= SUSPECT_AFTER_INTERRUPTIONS


def excused(run: RunRecord) -> RunRecord:
    """A clean stop is not the run's doing: take off the interruption that the next start adds."""
    return replace(run, interruptions=run.interruptions - 1, alone=False)


def _recovered(run: RunRecord, was_running: bool, agent_ids: Container[str], now: int) -> RunRecord:
    if run.outcome:
        return replace(run, reply_to=None)  # It was delivered when it ended.
    if run.given_up and was_running:  # Even looking for its reply did not go well.
        return replace(run, outcome=interrupted(run.given_up, now))
    if (agent_id := agent_of(run.session_key)) not in agent_ids:
        return replace(run, outcome=interrupted(f"There is no longer an agent {agent_id!r}.", now))
    if now - run.accepted_at > MAX_AGE_MS:
        why = "The message was more than a day old when the runtime came back, so it was not run."
    elif run.alone:
        why = "The process died three times while this message ran, so it is not run again."
    else:
        return replace(run, interruptions=run.interruptions + was_running)
    return replace(run, given_up=why)


def interrupted(why: str, now_ms: int) -> Outcome:
    return Outcome("error", why, "interrupted", ended_at=now_ms)
