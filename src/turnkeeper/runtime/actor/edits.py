"""The step that takes a conversation back to one of its messages, and asks again from there.

An edit and a regenerate are the same work, `Edit`: a new message takes the place of an old one, and
for a regenerate it is a copy. The old message and all that came after it are *withdrawn*. They stay
on disk, but are no longer in the history, the context or the search index.

Invariants:

1. Earlier runs are aborted first, because their messages are withdrawn too. The edit is therefore
   first in the queue, and nothing can change the branch before its message is stored.
2. Going back and asking again are one durable step. In the same transcript, the new message names
   the old one's parent as its own, so one line does both. If the old message came from an earlier
   transcript, the move to a new transcript and the run are one commit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError, UnavailableError
from turnkeeper.runs.record import Request, RunRecord, fingerprint_of
from turnkeeper.runs.work import Edit
from turnkeeper.runtime.actor import intake, transcripts, waits
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.sessions.reset import gone_back, succeeded
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.reader import Enough
from turnkeeper.storage.interface import Storage
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import Block, Text, UserMessage


class Change(NamedTuple):
    """What a caller asks to have different. `None` keeps what the old message has."""

    entry_id: str | None
    """The old message. `None` is the last that a person sent."""
    text: str | None = None
    attachments: Sequence[Block] | None = None
    by: str | None = None
    """If given, the old message must be from the sender with this id."""


class Found(NamedTuple):
    """A person's message, and where it is."""

    entry: Entry
    file: Row
    """Names the transcript that it was first written to, or the oldest copy that is left."""
    parent: Entry | None
    """The entry before it there."""


async def accept(
    state: SessionState, change: Change, options: Request, run_id: str | None
) -> intake.Accepted:
    """Queue the edit. `options` gives its route and its settings; its content is not used."""
    record = state.new_record(Edit(change.entry_id or ""), options, run_id)
    record = replace(record, fingerprint=fingerprint_of(change))
    if known := await intake.find_repeat(state, record):
        return known, True
    intake.check_open(state, record)
    if change.entry_id or not state.queue:  # A refusal should abort nothing.
        _request_for(await _old_message(state, change), change, options)
    try:
        await transcripts.clear(state)
        found = await _old_message(state, change)
        request = _request_for(found, change, options)
        record = replace(
            state.new_record(record.work, request, record.run_id), fingerprint=record.fingerprint
        )
        await waits.cancel_withdrawn(state, partial(_context_before, state, found), found.entry)
        return await _go_back(state, found, record), False
    finally:
        await state.queue.release_lock_if_idle()


async def find_message(
    storage: Storage, key: str, row: Row, matches: Callable[[Entry], bool]
) -> Found | None:
    """A person's newest message that `matches`, back through rotations but not past a reset."""

    def is_wanted(entry: Entry) -> bool:
        return isinstance(entry.message, UserMessage) and matches(entry)

    def is_enough(tail: Sequence[Entry]) -> bool:
        return any(map(is_wanted, tail[1:]))

    found, file = None, row
    entries: Sequence[Entry] = ()
    for _ in row.usage_family_session_ids or (row.session_id,):
        entries = await _leading_to(() if found else entries, storage, key, file, is_enough)
        at = next((at for at in reversed(range(len(entries))) if is_wanted(entries[at])), None)
        if at is not None and (found is None or found.entry.id == entries[at].id):
            found = Found(entries[at], file, entries[at - 1] if at else None)
        elif found:
            break
        header = await storage.header(key, file)
        is_original = header and found and found.entry.timestamp > header.timestamp
        if is_original or not (header and header.parent_session):
            break
        file = Row(row.session_id, header.parent_session)
        earlier = await storage.header(key, file)
        if not (earlier and earlier.id in (row.usage_family_session_ids or ())):
            break  # It has been cleaned up, or it is the session that this one was forked from.
    return found


async def _leading_to(
    later: Sequence[Entry], storage: Storage, key: str, file: Row, enough: Enough
) -> Sequence[Entry]:
    """The branch of `file` that the next transcript's whole branch, `later`, carries on from.

    What follows that point in `file` was either copied, or left behind by an edit or a restore.
    """
    if first := next((each for each in later if each.message or each.type == "compaction"), None):
        before = (await storage.tail(key, file, enough, first.id)).entries
        if before or first.replaces:  # An edit of the very first message copies nothing.
            return before
    return (await storage.tail(key, file, enough)).entries


async def _old_message(state: SessionState, change: Change) -> Found:
    wanted = change.entry_id
    found = state.row and await find_message(
        state.storage, state.key, state.row, lambda entry: wanted in (None, entry.id)
    )
    if not found or await _is_about_to_be_withdrawn(state, found.entry.id):
        named = f" {wanted!r}" if wanted else ""
        raise InvalidRequestError(f"The conversation has no message{named} from a person.")
    return found


async def _is_about_to_be_withdrawn(state: SessionState, entry_id: str) -> bool:
    """Whether an accepted edit, whose own message is not stored yet, has withdrawn the entry."""
    edit = state.queue.unwritten_edit
    if not (edit and edit.parent_id and state.row):
        return False
    tail = await state.storage.tail(
        state.key, state.row, lambda tail: any(entry.id == edit.parent_id for entry in tail)
    )
    ids = [entry.id for entry in tail.entries]
    return edit.replaced_id in ids and entry_id in ids[ids.index(edit.replaced_id) :]


def _request_for(found: Found, change: Change, options: Request) -> Request:
    """The new message is from the old one's sender, so its tools act for the same person."""
    old = found.entry.message
    assert isinstance(old, UserMessage)
    if change.by is not None and change.by != (old.sender and old.sender.id):
        raise InvalidRequestError(
            "Only its sender can change a message, or have it answered again."
        )
    attachments = change.attachments
    if attachments is None:
        attachments = [block for block in old.blocks if not isinstance(block, Text)]
    text = old.text if change.text is None else change.text
    if not (text.strip() or attachments):
        raise InvalidRequestError("The message is blank: message or attachment required.")
    return replace(
        options.with_content(text, attachments), sender=old.sender, metadata=old.metadata
    )


async def _go_back(state: SessionState, found: Found, record: RunRecord) -> LiveRun:
    row, now = state.row_or_new(), state.clock.now_ms()
    is_here = found.file.session_file == row.session_file
    if found.parent and is_here and not await _is_a_copy(state, found):
        record = replace(record, work=Edit(found.entry.id, found.parent.id))
        run = await state.queue.accept(record, gone_back(row, now))
        if isinstance(run, RunRecord):
            raise UnavailableError(
                "Another runtime has just taken that idempotency key. Try again."
            )
        state.rotation_due = False
        state.publish(RowChanged(state.key, "rewind"))
        return run
    entries = await _context_before(state, found)
    successor = gone_back(succeeded(row, state.clock.new_id(), now), now)
    parent = state.storage.located(state.key, found.file).session_file
    record = replace(record, work=Edit(found.entry.id))
    moved = await transcripts.move(
        state, successor, "rewind", entries=entries, parent=parent, command=record
    )
    assert moved is not None
    return moved


async def _is_a_copy(state: SessionState, found: Found) -> bool:
    """Whether a rotation, a fork or a restore may have copied the message to where it was found."""
    header = await state.storage.header(state.key, found.file)
    return bool(header and header.parent_session and found.entry.timestamp <= header.timestamp)


async def _context_before(state: SessionState, found: Found) -> Sequence[Entry]:
    """What the model saw just before the message."""
    storage, key = state.storage, state.key
    if found.parent is None:
        return ()
    before = (await storage.tail(key, found.file, covers_context, found.parent.id)).entries
    if not await _is_a_copy(state, found) or Context.of(before).compaction:
        return Context.of(before).entries
    # The original is out of reach. A later summary of what came before the copies must not be lost.
    ids = [*(entry.id for entry in before), found.entry.id]
    whole = (await storage.tail(key, found.file, lambda tail: False)).entries
    for summary in whole:
        if summary.type == "compaction" and (first := summary.first_kept_entry_id) in ids:
            first = summary.id if first == found.entry.id else first
            return [*before, replace(summary, first_kept_entry_id=first)]
    return before
