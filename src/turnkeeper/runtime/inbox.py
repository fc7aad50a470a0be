"""Letters that take a message in. It is durable before anyone hears that it was accepted."""

import hashlib

from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError, TurnkeeperError, UnavailableError
from turnkeeper.runtime import branching
from turnkeeper.runtime.aborting import abort_runs
from turnkeeper.runtime.events import RowChanged
from turnkeeper.runtime.run import LiveRun
from turnkeeper.runtime.state import SessionState
from turnkeeper.sessions import keys
from turnkeeper.sessions.queueing import next_step
from turnkeeper.sessions.routing import may_send, routed_row
from turnkeeper.storage.runs import ReplyTo, Request, RunRecord

Accepted = tuple[LiveRun, bool]
"""A run, and whether it was known already."""


def new_record(state: SessionState, request: Request, run_id: str | None) -> RunRecord:
    content = jsontext.encode((request.text, request.images, request.sender and request.sender.id))
    route = request.route if request.respond else None
    return RunRecord(
        session_key=state.key,
        run_id=run_id or state.clock.new_id(),
        fingerprint=hashlib.blake2b(content, digest_size=12).hexdigest(),
        entry_id=state.clock.new_id(),
        accepted_at=state.clock.now_ms(),
        request=request,
        reply_to=ReplyTo(route, request.origin, request.metadata) if route else None,
    )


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
    if parent_key and state.storage.row(parent_key):
        await branching.create(state, {}, parent_key, fork=True)
    before = state.row
    row = routed_row(state.row_or_new(), state.key, run.request.route)
    if earlier := await state.storage.accept(record, None if row == before else row):
        return _same_run(state, record, earlier), True
    state.queue.append(run)
    if before is None:
        state.publish(RowChanged(state.key, "create"))
    await _interrupt_if_asked(state, run)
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
    return _same_run(state, record, earlier) if earlier else None


def _same_run(state: SessionState, record: RunRecord, earlier: RunRecord) -> LiveRun:
    if earlier.fingerprint != record.fingerprint:
        raise InvalidRequestError(
            f"Idempotency key {record.run_id!r} was already used for a different message."
        )
    return next((run for run in state.queue if run.id == record.run_id), None) or LiveRun(earlier)


async def _interrupt_if_asked(state: SessionState, run: LiveRun) -> None:
    settings = state.queue_settings(run)
    if settings.mode != "interrupt" or not state.turn:
        return
    if next_step(settings, state.turn.run.waiting, [run.waiting]).interrupt:
        earlier = [other for other in state.unended[:-1] if other.waiting.kin is not None]
        try:
            await abort_runs(state, earlier)
        except TurnkeeperError:
            return  # The message is accepted all the same, and the cancelled turn ends itself.


def as_compaction(record: RunRecord, focus: str | None) -> RunRecord:
    return replace(record, kind="compact", focus=focus or None)
