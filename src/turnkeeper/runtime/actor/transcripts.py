"""Steps that give a session another transcript: reset, rotation, fork, restore and delete.

Each of them is a *move*. The old transcript first gets every message that it is due, and the row,
the waiting runs and the new transcript are then committed together.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.compaction.successor import successor_entries
from turnkeeper.errors import SessionBusyError
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.runtime.actor import waits
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import become_owner
from turnkeeper.runtime.services.events import Notice, RowChanged
from turnkeeper.sessions.reset import expiry, policy_for, reset_row, succeeded
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Retirement
from turnkeeper.transcript.background import reaches_a_persons_turn, unanswered_announcements
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry, epoch_ms

MAX_FORK_TOKENS = 100_000

_ANSWERABLE_MS = 24 * 3600 * 1000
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
    leaf_id: str | None = None,
    command: RunRecord | None = None,
    answer: Outcome | None = None,
) -> LiveRun | None:
    """With no `row`, delete the session. Raises `SessionBusyError` at once if the lock is taken.

    If `entries` were made from the end of the transcript, `leaf_id` is the entry that ended it. The
    move is then refused in the same way if another writer has appended since.

    A `/new` or `/reset` is committed with its move, as `command`. It has its `answer`, or else it
    is the first message of the new transcript. Its run is returned.
    """

    async def commit(runs: Sequence[RunRecord]) -> None:
        await state.storage.move(
            state.key, row, entries, old=old, retirement=retirement, parent=parent, runs=runs
        )

    try:
        old = state.writer.transcript if await _settled(state) else None
        if old and leaf_id and old.context.leaf_id != leaf_id:
            raise SessionBusyError("The session is busy: another process has written to it.", None)
        run = await state.queue.commit_move(commit, row, command, answer)
    finally:
        await state.queue.release_lock_if_idle()
    state.stop_compaction()
    await state.close_transcript()
    state.publish(RowChanged(state.key, reason))
    return run


async def clear(state: SessionState) -> None:
    """Abort everything and take the lock, ahead of a move that a caller asked for.

    The actor may wait here, for another runtime or another writer. Nothing is left running that
    could need the actor, and messages that come later must not overtake the move.
    """
    await become_owner(state, aborting=True)
    await state.abort()
    await state.when_unlocked(lambda: _settled(state))


async def clear_for_good(state: SessionState) -> None:
    """`clear`, and cancel every wait, as a person is ending this conversation."""
    await clear(state)
    await waits.cancel_all(state)


async def reset(state: SessionState) -> Row:
    """Abort everything, and start an empty transcript."""
    await clear_for_good(state)
    await move(state, row := fresh_row(state), "reset", "reset")
    return state.row or row


def fresh_row(state: SessionState) -> Row:
    """The row that a reset now would give the session."""
    if state.row is None:
        return state.row_or_new()
    return reset_row(state.row, state.clock.new_id(), state.clock.now_ms())


async def reset_if_expired(state: SessionState, run: LiveRun) -> None:
    """A person's message, at its turn, may be the first of a new day or of a long silence's end."""
    row = state.row
    if not row or run.request.origin != "person":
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
    kept: Sequence[Entry] = ()
    if run.request.route:  # The chat may be answering something that the assistant sent unasked.
        tail = await state.storage.tail(state.key, row, reaches_a_persons_turn)
        kept = unanswered_announcements(tail.entries, run.record.accepted_at - _ANSWERABLE_MS)
    await move(state, replace(fresh, updated_at=state.clock.now_ms()), why, "reset", kept)
    state.publish(Notice(state.key, _EXPIRY_NOTICES[why]))


async def rotate(state: SessionState) -> None:
    """Continue in a file that holds only the context. Raises `SessionBusyError` as `move` does."""
    try:
        row = await _settled(state)
    except BaseException:
        await state.queue.release_lock_if_idle()
        raise
    if row:
        entries = successor_entries(context := state.writer.transcript.context)
        parent = state.storage.located(state.key, row).session_file
        successor = succeeded(row, state.clock.new_id(), state.clock.now_ms())
        await move(
            state, successor, "compact", entries=entries, parent=parent, leaf_id=context.leaf_id
        )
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
    """Store the queue's leftovers, and hold the transcript's lock."""
    await state.queue.settle()
    if state.row:
        await state.writer.transcript.lock()
    return state.row
