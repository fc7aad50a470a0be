"""The steps that settle a wait, and that bring its outcome to the conversation."""

from msgspec.structs import replace

from turnkeeper.runs.record import RunRecord
from turnkeeper.runs.waits import check_decision, check_repeat, outcome_call, outcome_of_unrun
from turnkeeper.runs.work import Decision, FollowUp
from turnkeeper.runtime.actor import intake, lifecycle, waits
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.services.events import WaitChanged
from turnkeeper.storage.sql.waits import StoredWait
from turnkeeper.transcript.entries import Entry


async def settle(state: SessionState, wait_id: str, decision: Decision) -> intake.Accepted:
    """Commit the decision and the follow-up together, and return the follow-up.

    Raises `InvalidRequestError` if the wait was settled otherwise.
    """
    stored = await _find(state, wait_id)
    check_decision(stored.wait, decision)
    # A decision that comes too late loses, however far behind the timer is.
    is_late = decision.at >= stored.wait.expires_at
    made = Decision("expired", decision.at) if is_late else decision
    record, accepted = _follow_up(state, stored, made), None
    if stored.stage == "open":
        accepted = await intake.accept(state, record)
        stored = await _find(state, wait_id)  # Another runtime may have come first.
        if stored.decision == made and not accepted[1]:
            state.publish(WaitChanged(state.key, stored.wait))
    check_repeat(stored.wait, stored.decision, decision)
    if accepted:
        return accepted
    known = await intake.find_repeat(state, record)
    # A run is forgotten after a day, while its wait keeps the outcome for a month.
    return known or LiveRun(replace(record, outcome=stored.outcome)), True


async def follow_up_expired(state: SessionState, wait_id: str) -> LiveRun | None:
    """Queue the follow-up of a wait that has expired, unless that is no longer owed."""
    stored = await waits.find(state, wait_id)
    if not (stored and stored.decision and stored.stage == "expired"):
        return None
    return (await intake.accept(state, _follow_up(state, stored, stored.decision)))[0]


async def store_untold(state: SessionState, wait_id: str) -> bool:
    """Store the outcome that a follow-up did not get to, as it failed or was aborted before.

    No tool runs and no model is asked. Returns `False` if the session is busy.
    """
    stored = await waits.find(state, wait_id)
    if not (stored and stored.decision and stored.stage == "untold"):
        return True
    if state.queue or not state.is_owner:
        return False
    wait, now_ms = stored.wait, state.clock.now_ms()
    for message in (outcome_call(wait, now_ms), outcome_of_unrun(wait, stored.decision, now_ms)):
        entry = Entry("message", state.clock.new_id(), run_id=wait.follow_up_id, message=message)
        await lifecycle.add_entry(state, entry)
    await state.storage.waits.close_untold(wait_id)
    return True


def _follow_up(state: SessionState, stored: StoredWait, decision: Decision) -> RunRecord:
    wait, opening = stored.wait, stored.opening
    record = state.new_record(FollowUp(wait.id, decision), opening.request, wait.follow_up_id)
    return replace(record, needs_code=opening.needs_code)


async def _find(state: SessionState, wait_id: str) -> StoredWait:
    if stored := await waits.find(state, wait_id):
        return stored
    raise waits.no_such_wait(wait_id)
