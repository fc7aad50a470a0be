"""Steps that store what a compaction made."""

import logging

from msgspec.structs import replace

from turnkeeper.compaction.job import Job, Summary
from turnkeeper.errors import CompactionError, TurnkeeperError
from turnkeeper.runtime.actor import transcripts
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.sessions.rows import Checkpoint, CheckpointPlace, Row
from turnkeeper.storage.interface import Storage
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, UserMessage

logger = logging.getLogger(__name__)

MAX_CHECKPOINTS = 25
CHECKPOINT_SUMMARY_CHARS = 240
_CHECKPOINT_REASONS = {"manual": "manual", "overflow": "overflow-retry"}


async def splice(state: SessionState, job: Job, summary: Summary, entry_id: str) -> Summary | None:
    """Store a summary of `job`'s snapshot; or return `None` if a model call is under way."""
    if (turn := state.queue.turn) and not turn.between_calls.is_set():
        return None
    try:
        await state.writer.transcript.lock()
        context = state.writer.transcript.context
        if not (context.compaction and context.compaction.id == entry_id):  # As after a full disk.
            await state.writer.append([_entry(job.context, context, summary, entry_id)])
        entry = state.writer.transcript.context.compaction
        assert entry is not None
        summary = replace(summary, first_kept_entry_id=entry.first_kept_entry_id)
        await state.save(_compacted_row(state, job, summary, entry), "compact")
    finally:
        await state.queue.release_lock_if_idle()
    state.failed_summary = None
    state.services.unfinished_summaries.forget(state.key)
    state.rotation_due = job.config.truncate_after_compaction
    return summary


async def rotate_if_due(state: SessionState) -> None:
    """Files rotate between turns, so that recovery finds all of a run in one."""
    if state.rotation_due and not state.queue.has_begun_a_message:
        try:
            if not _ends_a_summarised_turn_in_failure(state.writer.transcript.context):
                await transcripts.rotate(state)
        except TurnkeeperError as error:
            logger.warning("%s keeps its transcript for now: %s", state.key, error)


def _ends_a_summarised_turn_in_failure(context: Context) -> bool:
    """A retry needs that turn's message, which a rotation would leave behind."""
    messages = [entry.message for entry in context.entries if entry.message]
    if not messages or any(isinstance(message, UserMessage) for message in messages):
        return False
    return isinstance(last := messages[-1], AssistantMessage) and last.stop_reason == "error"


async def record_flush(state: SessionState, succeeded: bool) -> None:
    if (row := state.row) is None:
        return
    if succeeded:
        row = replace(
            row,
            memory_flush_at=state.clock.now_ms(),
            memory_flush_compaction_count=row.compaction_count or 0,
            memory_flush_failure_count=None,
        )
    else:
        row = replace(row, memory_flush_failure_count=(row.memory_flush_failure_count or 0) + 1)
    await state.storage.commit(state.key, row=row)


async def with_whole_summary(storage: Storage, key: str, made: Checkpoint) -> Checkpoint:
    """A row has only the start of each summary. This reads the rest, if its transcript is there."""
    place = made.post_compaction
    if not (place.entry_id and (made.summary or "").endswith("…")):
        return made
    file = Row(place.session_id, place.session_file)
    branch = await storage.tail(key, file, bool, place.entry_id, attachments=False)
    whole = branch.entries[-1].summary if branch.entries else None
    return replace(made, summary=whole) if whole else made


def told_summary(text: str, entry_id: str | None, row: Row | None) -> Summary | None:
    """What a caller's compaction made. Its sizes are lost if a reset has followed at once."""
    if not entry_id:
        return None
    for made in (row and row.compaction_checkpoints) or ():
        if made.post_compaction.entry_id == entry_id:
            before, after = made.tokens_before or 0, made.tokens_after or 0
            return Summary(text, made.first_kept_entry_id, before, after, {}, False)
    return Summary(text, None, 0, 0, {}, False)


def _shortened(made: Checkpoint) -> Checkpoint:
    """Every rewrite of the store copies the row, so it keeps only the start of a summary."""
    text = made.summary or ""
    if len(text) <= CHECKPOINT_SUMMARY_CHARS or not made.post_compaction.entry_id:
        return made
    return replace(made, summary=text[: CHECKPOINT_SUMMARY_CHARS - 1] + "…")


def _entry(snapshot: Context, now: Context, summary: Summary, entry_id: str) -> Entry:
    """What came after the snapshot is always kept."""
    ids = [*(entry.id for entry in now.entries), entry_id]
    if snapshot.leaf_id not in ids or now.summary != snapshot.summary:
        raise CompactionError("The conversation left the branch that was being summarised.")
    return Entry(
        "compaction",
        entry_id,
        summary=summary.text,
        first_kept_entry_id=summary.first_kept_entry_id or ids[ids.index(snapshot.leaf_id) + 1],
        tokens_before=summary.tokens_before,
        details=summary.details,
        from_hook=summary.from_hook,
    )


def _compacted_row(state: SessionState, job: Job, summary: Summary, entry: Entry) -> Row:
    row, now = state.storage.located(state.key, state.row_or_new()), state.clock.now_ms()
    before = entry.parent_id or None
    checkpoint = Checkpoint(
        checkpoint_id=state.clock.new_id(),
        session_key=state.key,
        session_id=row.session_id,
        created_at=now,
        reason=_CHECKPOINT_REASONS.get(job.reason, "auto-threshold"),
        tokens_before=summary.tokens_before,
        tokens_after=summary.tokens_after,
        summary=summary.text,
        first_kept_entry_id=entry.first_kept_entry_id,
        pre_compaction=CheckpointPlace(row.session_id, None, before, before),
        follows=job.context.compaction.id if job.context.compaction else "",
        post_compaction=CheckpointPlace(row.session_id, row.session_file, entry.id, entry.id),
    )
    checkpoints = (*(row.compaction_checkpoints or ()), checkpoint)[-MAX_CHECKPOINTS:]
    return replace(
        row,
        updated_at=now,
        compaction_count=(row.compaction_count or 0) + 1,
        compaction_checkpoints=tuple(map(_shortened, checkpoints)),
        memory_flush_failure_count=None,
        used_tokens=None,
        compaction_error=None,
        total_tokens=state.writer.transcript.context.size(job.overhead_tokens).tokens,
        total_tokens_fresh=False,
    )
