"""The step that settles a wait: it commits the decision and the follow-up run together."""

from msgspec.structs import replace

from turnkeeper.runs.waits import check_decision, check_repeat
from turnkeeper.runs.work import Decision, FollowUp
from turnkeeper.runtime.actor import intake, waits
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.services.events import WaitChanged
from turnkeeper.storage.sql.waits import StoredWait


async def settle(state: SessionState, wait_id: str, decision: Decision) -> intake.Accepted:
    """Return the follow-up. Raises `InvalidRequestError` if the wait was settled otherwise."""
    stored = await _find(state, wait_id)
    check_decision(stored.wait, decision)
    if stored.stage == "open" and state.row is None:  # It was deleted by hand.
        await waits.cancel_all(state)
        stored = await _find(state, wait_id)
    # A decision that comes too late loses, however far behind the timer is.
    is_late = decision.at >= stored.wait.expires_at
    work = FollowUp(wait_id, Decision("expired", decision.at) if is_late else decision)
    record = state.new_record(work, stored.opening.request, stored.wait.follow_up_id)
    record = replace(record, needs_code=stored.opening.needs_code)
    accepted = None
    if stored.stage == "open":
        accepted = await intake.accept(state, record)
        stored = await _find(state, wait_id)  # Another runtime may have come first.
        if stored.decision and not accepted[1]:
            state.publish(WaitChanged(state.key, stored.wait))
    check_repeat(stored.wait, stored.decision, decision)
    if accepted:
        return accepted
    known = await intake.find_repeat(state, record)
    # A run is forgotten after a day, while its wait keeps the outcome for a month.
    return known or LiveRun(replace(record, outcome=stored.outcome)), True


async def _find(state: SessionState, wait_id: str) -> StoredWait:
    if stored := await state.storage.waits.find(wait_id):
        return stored
    raise waits.no_such_wait(wait_id)
