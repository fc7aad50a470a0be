"""What becomes of the runs that a crash left without an outcome.

A crash is counted against the run at the head of each queue, as only that one can have been
running. After two, the run is a suspect, and is resumed with nothing else running. A crash during
that shows it to be the cause, and it is given up.
"""

from collections.abc import Container, Iterable, Sequence

from msgspec.structs import replace

from turnkeeper.config.schema import Config
from turnkeeper.runs.record import Outcome, RunRecord, failed_turn_of, said_outcome
from turnkeeper.runs.work import is_colleagues_reply
from turnkeeper.sessions.keys import agent_of

MAX_AGE_MS = 24 * 3600 * 1000
SUSPECT_AFTER_INTERRUPTIONS = 2


def recovered(runs: Sequence[RunRecord], agent_ids: Container[str], now_ms: int) -> list[RunRecord]:
    """One session's unfinished runs, in order, as they must be committed before any is resumed."""
    head = next((run for run in runs if run.outcome is None), None)
    return [_recovered(run, run is head, agent_ids, now_ms) for run in runs]


def are_for_a_program(runs: Iterable[RunRecord], *, has_code: bool) -> bool:
    """Whether a runtime must leave a session's runs to one that has the program's code.

    It would answer them without the program's tools and rules. Later runs wait too, to keep order.
    """
    return not has_code and any(run.needs_code and not run.outcome for run in runs)


def is_for_another_node(key: str, waited_ms: int, config: Config) -> bool:
    """Whether a node of a cluster must leave a session's work to one that has its agent.

    Nodes differ during a rolling change of the config. If none has taken the work within a day,
    the agent is gone for good, and the work fails.
    """
    lacks_agent = agent_of(key) not in config.agents
    return lacks_agent and bool(config.storage.url) and waited_ms <= MAX_AGE_MS


def is_crash_suspect(run: RunRecord) -> bool:
    return not (run.outcome or run.given_up) and run.interruptions >= SUSPECT_AFTER_INTERRUPTIONS


def interrupted(why: str, now_ms: int) -> Outcome:
    """The outcome of a run that was given up."""
    return Outcome("error", why, "interrupted", ended_at=now_ms)


def _recovered(run: RunRecord, is_head: bool, agent_ids: Container[str], now: int) -> RunRecord:
    if run.outcome:
        return replace(run, reply_to=None)  # It was delivered when it ended.
    if run.after_clean_stop or run.parked_by:  # It was not running when the process ended.
        run, is_head = replace(run, after_clean_stop=False, parked_by=None, isolated=False), False
    if run.given_up and is_head:  # Even the search for its stored reply ended in a crash.
        return _ended(run, run.given_up, now)
    if (agent_id := agent_of(run.session_key)) not in agent_ids:
        return _ended(run, f"There is no longer an agent {agent_id!r}.", now)
    if now - run.accepted_at > MAX_AGE_MS:
        why = "The message was more than a day old when the runtime came back, so it was not run."
    elif run.isolated:
        why = "The process died three times while this message ran, so it is not run again."
    else:
        return replace(run, interruptions=run.interruptions + is_head)
    return replace(run, given_up=why)


def _ended(run: RunRecord, why: str, now: int) -> RunRecord:
    outcome = interrupted(why, now)
    if run.request and is_colleagues_reply(run.work):
        return replace(run, outcome=said_outcome(run, run.request.text, outcome))
    return replace(run, outcome=outcome, failed_turn=failed_turn_of(run, run))
