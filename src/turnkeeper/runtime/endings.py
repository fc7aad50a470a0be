"""Storing a run's message, and ending the run: the two things that happen exactly once."""

import logging
from collections.abc import Mapping, Sequence
from itertools import takewhile

import trio
from msgspec.structs import replace

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.events import RunEnded
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Text, UserMessage

logger = logging.getLogger(__name__)

SYSTEM_EVENT = "turnkeeper:system-event"


async def look_up_doubts(state: SessionState) -> Sequence[Entry]:
    """Find which runs' messages are in the transcript already, and return its end."""
    row = state.writing_to
    if row is None or not any(run.in_doubt for run in state.queue):
        return ()
    own = {run.id for run in state.queue}

    def reaches_an_earlier_run(tail: Sequence[Entry]) -> bool:
        asked = (
            e for e in tail if isinstance(e.message, UserMessage) or e.type == "custom_message"
        )
        return any(entry.run_id and entry.run_id not in own for entry in asked)

    entries = (await state.storage.tail(state.key, row, reaches_an_earlier_run)).entries
    found = {entry.id for entry in entries}
    for run in state.queue:
        run.stored, run.in_doubt = run.stored or run.record.entry_id in found, False
    return entries


async def store_messages(
    state: SessionState,
    runs: Sequence[LiveRun],
    closing: Entry | None = None,
    *,
    sync: bool,
    release: bool = False,
) -> None:
    """Append the runs' messages that are not stored yet, with `closing` after the turn's own."""
    await look_up_doubts(state)
    owed = [run for run in runs if not run.stored and run.record.kind == "message"]
    entries = list(map(_entry_of, owed))
    if closing and state.turn:
        later = runs[runs.index(state.turn.runs[-1]) + 1 :]
        entries.insert(sum(run not in later for run in owed), closing)
    try:
        # A power cut can keep a line and lose the one before, so one message at a time is unsynced.
        follows_another, batch = any(run.stored for run in state.queue), list[Entry]()
        for entry in entries:
            if follows_another and entry is not closing:
                await state.append(batch)
                if state.turn and closing in batch:
                    state.turn.closed = True
                batch = []
            follows_another |= entry is not closing
            batch.append(entry)
        await state.append(batch, sync=sync, release=release)
    except TurnkeeperError:
        for run in owed:
            run.in_doubt = True
        raise
    for run in owed:
        run.stored = True


async def end_runs(
    state: SessionState,
    outcomes: Mapping[LiveRun, Outcome],
    closing: AssistantMessage | None = None,
    row: Row | None = None,
    *,
    must_store: bool = False,
) -> None:
    """Sync the transcript, commit the outcomes, and only then tell anyone.

    A run that cannot reach the transcript still ends, unless `must_store`. Its message stays in
    the queue, and is stored ahead of the next one.
    """
    turn = state.turn if state.turn and state.turn.run in outcomes else None

    def is_done(run: LiveRun) -> bool:
        # A waiting message is stored only after its abort is durable. Otherwise recovery would
        # find it in the transcript, and take it for part of the turn before it.
        was_taken_up = bool(turn and run in turn.runs) or run.record.kind != "message"
        return bool(run.record.outcome) or (run in outcomes and was_taken_up)

    done = list(takewhile(is_done, state.queue))
    writing_to = state.writing_to
    if writing_to and any(run.record.kind != "abort" for run in done):
        last = None
        if turn and closing and not turn.closed:
            entry_id = outcomes[turn.run].message_id or state.clock.new_id()
            last = Entry("message", entry_id, run_id=turn.run.id, message=closing)
        try:
            await store_messages(state, done, last, sync=True, release=turn is state.turn)
        except TurnkeeperError as error:
            if must_store:
                raise
            logger.debug("Messages of %s wait to be stored: %s", state.key, error)
            done = [run for run in done if run.record.kind != "message"]
        if turn:
            turn.closed = True
    records = {
        run: updated_record(run.record, outcomes.get(run), None if run in done else writing_to)
        for run in state.queue
        if run in outcomes or run in done
    }
    if records:
        started = trio.current_time()
        await state.storage.commit(state.key, list(records.values()), row)
        state.services.statistics.commits.add_since(started)
    for run, record in records.items():
        run.record = record
    state.queue = [run for run in state.queue if run not in done]
    if turn:
        turn.dismiss()
        turn.between_calls.set()
        state.turn = None
    await state.release_if_idle()
    for run, outcome in outcomes.items():
        announce(state, run, outcome)


def announce(state: SessionState, run: LiveRun, outcome: Outcome) -> None:
    run.end(outcome)
    if run.is_chat:
        state.services.statistics.count_run(run.record, run.request.origin, outcome)
        state.publish(RunEnded(state.key, run.id, outcome, run.request.origin))


def updated_record(record: RunRecord, outcome: Outcome | None, awaiting: Row | None) -> RunRecord:
    """`awaiting` names the transcript that has yet to get the run's message, if one does."""
    place = awaiting and Row(session_id=awaiting.session_id, session_file=awaiting.session_file)
    return replace(
        record,
        outcome=record.outcome or outcome,
        request=record.request if awaiting else None,
        reply_to=None if record.outcome else record.reply_to,  # It was delivered when it ended.
        owed_to=place,
    )


def _entry_of(run: LiveRun) -> Entry:
    record, request = run.record, run.request
    if request.origin == "system":
        return Entry(
            "custom_message",
            record.entry_id,
            run_id=run.id,
            custom_type=SYSTEM_EVENT,
            content=f"System: {request.text}",
            display=False,
        )
    text = (Text(request.text),) if request.text else ()
    route = request.route
    message = UserMessage(
        (*text, *request.images) if request.images else request.text,
        timestamp=record.accepted_at,
        idempotency_key=f"{run.id}:user",
        sender=request.sender,
        metadata=request.metadata,
        in_group=route.chat_type != "direct" if route else keys.is_group(record.session_key),
    )
    # A run that was aborted while it waited has no closing message to say so.
    stopped = bool(request.respond and record.outcome and record.outcome.status == "aborted")
    return Entry("message", record.entry_id, run_id=run.id, message=message, stopped=stopped)
