"""Steps that take a run in. It is durable before anyone hears that it was accepted."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from turnkeeper.errors import InvalidRequestError, QuotaError, TurnkeeperError, UnavailableError
from turnkeeper.runs.queue_policy import refusal_if_full
from turnkeeper.runs.quota import Customer
from turnkeeper.runs.record import RunRecord, unanswered
from turnkeeper.runs.work import Compact, Edit, FollowUp, Message, Retry, asks_for_a_reply
from turnkeeper.runtime.actor import lifecycle
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import LEFT_ALONE, interrupt_if_asked, sync_with_storage
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import may_send, routed_row
from turnkeeper.sessions.rows import is_paused
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, UserMessage

Accepted = tuple[LiveRun, bool]
"""A run, and whether it was known already."""


async def accept(state: SessionState, record: RunRecord) -> Accepted:
    """Queue a run, making the session if need be. A repeated key gives the earlier run."""
    try:
        check_open(state, record)
        cap = _check_room(state, record)
        if isinstance(record.work, Retry):
            await _check_retry(state, record.work)
    except TurnkeeperError:
        if known := await find_repeat(state, record):
            return known, True
        raise
    parent_key = None if state.row else keys.thread_parent(state.key)
    if parent_key and await state.storage.read_row(parent_key):
        with suppress(InvalidRequestError):  # The parent has just been deleted.
            await lifecycle.create(state, {}, parent_key, fork=True)
    before, request = state.row, record.request
    if is_paused(before):
        record = unanswered(record)
    came_from = request.route if request and request.origin == "person" else None
    if isinstance(record.work, FollowUp):  # The person may have moved to another channel since.
        came_from = None
    row = routed_row(before or state.row_or_new(), state.key, came_from)
    run = await state.queue.accept(record, None if row == before else row, cap)
    if isinstance(run, RunRecord):
        return await _same_run(state, record, run), True
    if before is None:
        state.publish(RowChanged(state.key, "create"))
    with suppress(TurnkeeperError):  # It is accepted all the same, and the others end later.
        await interrupt_if_asked(state, run)
    return run, False


async def within_quotas(
    state: SessionState,
    accept: Callable[[SessionState], Awaitable[Accepted]],
    customer: Customer,
    run_id: str | None,
    megabytes: float,
) -> Accepted:
    """Take the step `accept`, unless it is a new message that is past one of the quotas."""
    quotas = state.services.quotas
    try:
        with quotas.admitting(customer, state.key, megabytes) as ticket:
            await quotas.check_room(customer, state.key)
            await quotas.check_spending(customer)
            run, is_repeat = await accept(state)
            ticket.ended = run.ended
            return run, is_repeat
    except QuotaError as error:
        if not (run_id and await state.storage.find_run(state.key, run_id)):
            quotas.report(customer.name, error)
            raise
    return await accept(state)


def check_open(state: SessionState, record: RunRecord) -> None:
    """Raise if the session takes no such work now."""
    row = state.row
    is_childs = bool(record.request and record.request.parents)  # Its parent was accepted before.
    if state.services.stopping and not is_childs:
        raise UnavailableError("The runtime is stopping. Try again once it is back.")
    if row is None and not isinstance(record.work, Message):
        raise InvalidRequestError(f"There is no session {state.key!r}.")
    if isinstance(record.work, FollowUp):  # Its tool runs even where the model may not speak.
        return
    if row and row.archived_at is not None:
        raise InvalidRequestError(f"Session {state.key!r} is archived. Restore it first.")
    if is_paused(row) and isinstance(record.work, Edit | Retry):
        raise InvalidRequestError("A person has taken this chat over, so send a new message.")
    policy = state.services.config.session.send_policy
    if asks_for_a_reply(record.work) and not may_send(state.key, row, policy):
        raise InvalidRequestError(f"Session {state.key!r}: send blocked by session policy.")


async def find_repeat(state: SessionState, record: RunRecord) -> LiveRun | None:
    """The run that already has the record's id. Raises if that one is another message."""
    earlier = await state.storage.find_run(state.key, record.run_id)
    return await _same_run(state, record, earlier) if earlier else None


def _check_room(state: SessionState, record: RunRecord) -> int | None:
    """Raise if the queue has no room for it. Returns the cap, if one applies to it."""
    if isinstance(record.work, FollowUp):  # There are as few of them as of waits.
        return None
    if state.queue.is_for_a_program and state.is_owner:
        raise UnavailableError(f"The runs of {state.key} {LEFT_ALONE} /stop aborts them.")
    cap = state.queue_settings(record.request).cap
    if refusal := refusal_if_full(len(state.queue), cap):
        raise refusal
    return cap


async def _check_retry(state: SessionState, retry: Retry) -> None:
    """A failed turn can be taken up again only while it is the end of the conversation."""
    queued = [run for run in state.queue if not isinstance(run.work, Compact)]
    if queued:  # The failed message itself may still be there, waiting for the transcript.
        is_last = queued[-1].record.entry_id == retry.message_id
    else:
        tail = await state.storage.tail(state.key, state.row_or_new(), _has_user_message)
        is_last = _awaits_a_reply(tail.entries, retry.message_id)
    if not is_last:
        raise InvalidRequestError("The run cannot be retried: the conversation has gone on since.")


def _has_user_message(entries: Sequence[Entry]) -> bool:
    return any(isinstance(entry.message, UserMessage) for entry in entries)


def _awaits_a_reply(entries: Sequence[Entry], message_id: str) -> bool:
    """Whether that message is there, with no later message and no whole reply after it."""
    for entry in reversed(entries):
        message = entry.message
        if entry.id == message_id or isinstance(message, UserMessage):
            return entry.id == message_id
        is_last_word = isinstance(message, AssistantMessage) and not (
            message.failed or message.tool_calls
        )
        if is_last_word and entry.run_id:
            return False
    return False


async def _same_run(state: SessionState, record: RunRecord, earlier: RunRecord) -> LiveRun:
    if earlier.fingerprint != record.fingerprint:
        raise InvalidRequestError(
            f"Idempotency key {record.run_id!r} was already used for a different message."
        )
    if not (earlier.outcome or state.queue.find(record.run_id)):
        await sync_with_storage(state)  # Another runtime has only just accepted it.
        earlier = await state.storage.find_run(state.key, record.run_id) or earlier
    return state.queue.find(record.run_id) or LiveRun(earlier)
