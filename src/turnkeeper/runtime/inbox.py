"""Letters that take a message in. It is durable before anyone hears that it was accepted."""

from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError, TurnkeeperError, UnavailableError
from turnkeeper.runs.record import RunRecord
from turnkeeper.runtime.aborting import interrupt_if_asked
from turnkeeper.runtime.actor import lifecycle
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import keep_in_step
from turnkeeper.runtime.endings import updated_record
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import may_send, routed_row

Accepted = tuple[LiveRun, bool]
"""A run, and whether it was known already."""


async def accept(state: SessionState, record: RunRecord) -> Accepted:
    run = LiveRun(record)
    try:
        check_open(state, run)
        if len(state.queue) > (cap := state.queue_settings(run).cap):  # One runs, `cap` wait.
            raise UnavailableError(f"The session's queue is full ({cap} messages). Try again.")
    except TurnkeeperError:
        if known := await find_repeat(state, record):
            return known, True
        raise
    parent_key = None if state.row else keys.thread_parent(state.key)
    if parent_key:
        await state.storage.refresh_row(parent_key)
    if parent_key and state.storage.row(parent_key):
        await lifecycle.create(state, {}, parent_key, fork=True)
    before = state.row
    came_from = run.request.route if run.request.origin == "person" else None
    row = routed_row(state.row_or_new(), state.key, came_from)
    run.record = record = updated_record(record, None, row)
    if earlier := await state.storage.accept(record, None if row == before else row):
        return await _same_run(state, record, earlier), True
    state.queue.append(run)
    if before is None:
        state.publish(RowChanged(state.key, "create"))
    await interrupt_if_asked(state, run)
    return run, False


def check_open(state: SessionState, run: LiveRun) -> None:
    row = state.row
    if state.services.stopping:
        raise UnavailableError("The runtime is stopping. Try again once it is back.")
    if row and row.archived_at is not None:
        raise InvalidRequestError(f"Session {state.key!r} is archived. Restore it first.")
    policy = state.services.config.session.send_policy
    if run.record.kind == "message" and not may_send(state.key, row, policy):
        raise InvalidRequestError(f"Session {state.key!r}: send blocked by session policy.")


async def find_repeat(state: SessionState, record: RunRecord) -> LiveRun | None:
    earlier = await state.storage.find_run(state.key, record.run_id)
    return await _same_run(state, record, earlier) if earlier else None


async def _same_run(state: SessionState, record: RunRecord, earlier: RunRecord) -> LiveRun:
    if earlier.fingerprint != record.fingerprint:
        raise InvalidRequestError(
            f"Idempotency key {record.run_id!r} was already used for a different message."
        )
    if not (earlier.outcome or any(run.id == record.run_id for run in state.queue)):
        await keep_in_step(state)  # Another runtime has only just accepted it.
        earlier = await state.storage.find_run(state.key, record.run_id) or earlier
    return next((run for run in state.queue if run.id == record.run_id), None) or LiveRun(earlier)


def as_compaction(record: RunRecord, focus: str | None) -> RunRecord:
    return replace(record, kind="compact", argument=focus or None)
