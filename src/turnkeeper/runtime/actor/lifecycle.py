"""Steps that make or remove a session, or take it to another point of its history."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError, UnavailableError
from turnkeeper.runtime.actor import transcripts, waits
from turnkeeper.runtime.actor.patches import patched_row
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import become_owner
from turnkeeper.sessions import keys
from turnkeeper.sessions.patch import Changes
from turnkeeper.sessions.reset import gone_back, succeeded
from turnkeeper.sessions.rows import Row, inheriting
from turnkeeper.storage.interface import Storage
from turnkeeper.transcript.context import Context, covers_context, with_doubt_of_open_calls
from turnkeeper.transcript.entries import Entry

Source = tuple[Sequence[Entry], str | None]
"""Entries to start a transcript with, and the `session_file` that they came from."""

_CHILDREN_SECONDS = 5


class Erased(msgspec.Struct, frozen=True, rename="camel"):
    """What an erasure found."""

    key: str
    had_row: bool
    removed_files: int
    forks: tuple[str, ...]
    """The sessions that began from this one. They may hold a copy of it, and are not erased."""
    unattributed: tuple[str, ...]
    """The agent's archives that OpenClaw left with no sign of whose they are. They stay."""
    subagents: tuple[str, ...] = ()
    """The sessions below this one, which were erased with it."""


async def create(
    state: SessionState,
    changes: Changes,
    parent_key: str | None = None,
    *,
    fork: bool = False,
    source: Source = ((), None),
    parent_is_running: Callable[[], bool] = lambda: False,
) -> Row:
    """A session that exists already is left as it is."""
    if state.row is None:
        await become_owner(state, aborting=False)
    if state.row:
        return state.row
    if fork and not parent_key:
        raise InvalidRequestError("A fork needs a parent session.")
    parent = await state.storage.read_row(parent_key) if parent_key else None
    if parent_key and not parent:
        raise InvalidRequestError(f"There is no parent session {parent_key!r}.")
    row = replace(state.row_or_new(), parent_session_key=parent_key)
    if parent and parent_key:
        row = inheriting(row, parent)
        if fork:
            source = await transcripts.fork_source(state, parent_key, parent)
            if parent_is_running():
                raise UnavailableError(f"The parent session {parent_key!r} has an active run.")
    if source[0]:
        row = _sized(row, source[0])
    row = patched_row(state, replace(row, forked_from_parent=bool(source[1]) or None), changes)
    await transcripts.move(state, row, "create", entries=source[0], parent=source[1])
    return state.row or row


async def delete(
    state: SessionState, keep_transcript: bool, check: Callable[[Row], None] | None
) -> bool:
    """`check` sees the row as it is at that moment, and raises to refuse."""
    if keys.is_main(state.key, state.services.config):
        raise InvalidRequestError("An agent's main session cannot be deleted; reset or erase it.")
    if state.row is None:
        return False
    if check:
        check(state.row)
    await transcripts.clear_for_good(state)
    await transcripts.move(state, None, "delete", "rotated" if keep_transcript else "deleted")
    return True


async def erase(state: SessionState) -> Erased:
    """If this is cut short, or raises, calling it again finishes the work."""
    had_row, erasure = state.row is not None, state.storage.erasure(state.key)
    try:
        await transcripts.clear_for_good(state)
        # A tool or a memory flush that was cancelled may still be writing a note.
        with trio.move_on_after(_CHILDREN_SECONDS):
            while state.nursery.child_tasks:  # noqa: ASYNC110
                await trio.sleep(0.005)
        await erasure.find()
        if state.storage.row_json(state.key) is not None:
            await transcripts.move(state, None, "delete", "deleted")
    finally:
        await state.queue.release_lock_if_idle()
    removed = await erasure.finish()
    forks = tuple(sorted(erasure.forks))
    return Erased(state.key, had_row, removed, forks, tuple(erasure.unattributed))


async def restore(state: SessionState, source: Source) -> Row:
    """Start a transcript with a checkpoint's entries. The one that is left stays on disk."""

    async def kept() -> Sequence[Entry]:
        return source[0]

    await transcripts.clear(state)
    await waits.cancel_withdrawn(state, kept)
    row = gone_back(_successor(state, source), state.clock.now_ms())
    await transcripts.move(state, row, "restore", entries=source[0], parent=source[1])
    return state.row or row


def _successor(state: SessionState, source: Source) -> Row:
    row = succeeded(state.row_or_new(), state.clock.new_id(), state.clock.now_ms())
    return replace(_sized(row, source[0]), used_tokens=None)


def _sized(row: Row, entries: Sequence[Entry]) -> Row:
    """`row`, with the size of the entries that it starts from. No model has counted them yet."""
    return replace(row, total_tokens=Context.of(entries).size().tokens, total_tokens_fresh=False)


async def trim(state: SessionState, max_lines: int) -> int | None:
    """Keep the last entries, with no summary. Returns how many lines, or `None` if it had fewer."""
    kept = max(max_lines - 2, 1)  # The header and the entry that names the session are lines too.

    async def what_stays(leaf_id: str | None = None) -> Source | None:
        if (row := state.row) is None:
            return None
        branch = await state.storage.tail(
            state.key, row, lambda tail: len(tail) > kept + 1, leaf_id
        )
        file = state.storage.located(state.key, row).session_file
        return (branch.entries[-kept:], file) if len(branch.entries) > kept + 1 else None

    async def cut() -> int:
        try:
            if not (source := await what_stays()):  # The aborted runs have added their messages.
                what = "reset" if state.row else "deleted"
                raise UnavailableError(f"Session {state.key!r} was {what} during its trim.")
            (entries, file), row = source, _successor(state, source)
            leaf_id = entries[-1].id
            await transcripts.move(
                state, row, "compact", entries=entries, parent=file, leaf_id=leaf_id
            )
            return kept + 2
        finally:
            await state.writer.release()

    edit = state.queue.unwritten_edit
    if not await what_stays(edit.parent_id if edit else None):
        return None
    await transcripts.clear(state)
    return await state.when_unlocked(cut)


async def checkpoint_source(storage: Storage, key: str, checkpoint_id: str, before: bool) -> Source:
    """The context just after a compaction, or just before it."""
    row = storage.row(key)
    checkpoints = (row and row.compaction_checkpoints) or ()
    checkpoint = next((each for each in checkpoints if each.checkpoint_id == checkpoint_id), None)
    if checkpoint is None:
        raise InvalidRequestError(f"Session {key!r} has no checkpoint {checkpoint_id!r}.")
    pre, post = checkpoint.pre_compaction, checkpoint.post_compaction
    place, file = post, Row(post.session_id, post.session_file)
    if before or not (post.entry_id or post.leaf_id):
        place = pre
        if pre.session_file:  # A snapshot, as older versions of OpenClaw wrote.
            file = Row(pre.session_id, pre.session_file)
        elif pre.session_id != post.session_id:  # OpenClaw names only the successor's file.
            header = await storage.header(key, file)
            file = Row(pre.session_id, header.parent_session if header else None)
    branch = await storage.tail(key, file, covers_context, place.entry_id or place.leaf_id)
    if not branch.entries:
        raise InvalidRequestError(f"The transcript of checkpoint {checkpoint_id!r} is gone.")
    entries = with_doubt_of_open_calls(Context.of(branch.entries).entries)
    return entries, storage.located(key, file).session_file


async def add_entry(state: SessionState, entry: Entry) -> Entry:
    """Raises `SessionBusyError` at once if another process has the transcript."""
    try:
        (stored,) = await state.writer.append([entry])
    finally:
        await state.queue.release_lock_if_idle()
    await state.save(replace(state.row_or_new(), updated_at=state.clock.now_ms()), "patch")
    return stored


async def change_branch(state: SessionState, entry: Entry, leaf_id: str | None) -> bool:
    """Append an entry that moves the leaf, unless the leaf is no longer `leaf_id`.

    A `leaf` entry is on no branch, so a second attempt could not find the first. It is therefore
    left out if the leaf is its target already.
    """
    state.stop_compaction()
    transcript = state.writer.transcript
    await transcript.lock()
    leaf_now = transcript.context.leaf_id
    if leaf_now not in (entry.id, entry.target_id):
        if leaf_now != leaf_id:
            return False
        await waits.cancel_withdrawn(state, partial(_context_at, state, entry))
        await state.writer.append([entry])
    state.rotation_due = False
    await state.save(gone_back(state.row_or_new(), state.clock.now_ms()), "patch")
    return True


async def _context_at(state: SessionState, move: Entry) -> Sequence[Entry]:
    """The entries that the context is made of, once `move` has made its target the leaf."""
    target_id = move.target_id or move.parent_id or None
    return (
        await state.storage.tail(state.key, state.row_or_new(), covers_context, target_id)
    ).entries
