"""Letters that give a session another transcript: reset, rotation, fork, restore and delete."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from turnkeeper.compaction.successor import successor_entries
from turnkeeper.runtime.aborting import abort
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import become_owner
from turnkeeper.runtime.endings import end_runs, updated_record
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.events import Notice, RowChanged
from turnkeeper.sessions.reset import expiry, policy_for, reset_row, succeeded
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Retirement
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry, epoch_ms

MAX_FORK_TOKENS = 100_000

_EXPIRY_NOTICES = {
    "daily": "A new session has started, as one does each day. The earlier one is archived.",
    "idle": "A new session has started, as this one was idle. The earlier one is archived.",
}


async def move(
    state: SessionState,
    row: Row | None,
    reason: str,
    retirement: Retirement = "rotated",
    entries: Sequence[Entry] = (),
    *,
    parent: str | None = None,
    runs: Sequence[LiveRun] = (),
) -> None:
    """Raises `SessionBusyError` at once if another process has the old transcript.

    `runs` are committed with the move. Like those that wait, they belong to the new transcript.
    """
    try:
        old = await _settled(state)
        following = {
            run: updated_record(run.record, None, row) if row and run.record.request else run.record
            for run in (*(state.queue if row else ()), *runs)
        }
        await state.storage.move(
            state.key,
            row,
            entries,
            old=state.transcript if old else None,
            retirement=retirement,
            parent=parent,
            runs=list(following.values()),
        )
    finally:
        await state.release_if_idle()
    for run, record in following.items():
        run.record = record
    state.stop_chore()
    await state.close_transcript()
    state.publish(RowChanged(state.key, reason))


async def clear(state: SessionState) -> None:
    """Abort everything and take the lock, ahead of a move that a caller asked for.

    This is the one wait in the actor's own loop: nothing is left running that could need the
    actor, and messages that come later must not overtake the move.
    """
    await become_owner(state, aborting=True)
    await abort(state)
    await state.when_unlocked(lambda: _settled(state))


async def reset(
    state: SessionState,
    runs: Sequence[LiveRun] = (),
    adjust: Callable[[Row], Row] = lambda row: row,
) -> Row:
    await clear(state)
    row = reset_row(state.row, state.clock.new_id(), state.clock.now_ms()) if state.row else None
    row = adjust(row or state.row_or_new())
    await move(state, row, "reset", "reset", runs=runs)
    return state.row or row


async def reset_if_expired(state: SessionState, run: LiveRun) -> None:
    """A person's message, at its turn, may be the first of a new day or of a long silence's end."""
    row = state.row
    if not row or run.request.origin != "person" or run.record.kind != "message":
        return
    if row.session_started_at is None:
        header = await state.storage.header(state.key, row)
        started_at = (epoch_ms(header.timestamp) if header else None) or row.updated_at
        row = replace(row, session_started_at=started_at or run.record.accepted_at)
        await state.storage.commit(state.key, row=row)
    policy = policy_for(state.key, row, state.services.config.session)
    if not (why := expiry(row, policy, run.record.accepted_at, state.clock.zone)):
        return
    if run.request.resume_session_id == row.session_id:
        return
    fresh = reset_row(row, state.clock.new_id(), run.record.accepted_at)
    await move(state, replace(fresh, updated_at=state.clock.now_ms()), why, "reset")
    state.publish(Notice(state.key, _EXPIRY_NOTICES[why]))


async def rotate(state: SessionState) -> None:
    """Continue in a file that holds only the context. Raises `SessionBusyError` as `move` does."""
    try:
        row = await _settled(state)
    except BaseException:
        await state.release_if_idle()
        raise
    if row:
        entries = successor_entries(state.transcript.context)
        parent = state.storage.located(state.key, row).session_file
        successor = succeeded(row, state.clock.new_id(), state.clock.now_ms())
        await move(state, successor, "compact", entries=entries, parent=parent)
        state.rotated_bytes = sum(len(entry.line) for entry in entries)


async def fork_source(
    state: SessionState, parent_key: str, parent: Row
) -> tuple[Sequence[Entry], str | None]:
    """The parent's context and its file; or nothing, if that is too large to be of use."""
    context = Context.of((await state.storage.tail(parent_key, parent, covers_context)).entries)
    if context.size().tokens > MAX_FORK_TOKENS:
        return (), None
    return context.entries, state.storage.located(parent_key, parent).session_file


async def _settled(state: SessionState) -> Row | None:
    """Store what the transcript is owed, and hold its lock."""
    if state.writing_to:
        await end_runs(state, {}, must_store=True)
    if state.row:
        await state.transcript.lock()
    return state.row
