"""A session's runs, in order of arrival. Nothing else changes a run, in memory or in storage.

`runs.machine` says what may happen to one run. The queue feeds that machine its events, and keeps
the transcript and storage in step with it. Only the session's actor calls the queue.

These invariants hold:

1. A run is in storage before any caller hears of it, and so is its outcome.
2. A reply is synced in the transcript before its outcome is committed. An error or an abort does
   not need the transcript: if that is out of reach the run still ends, and its message is a
   *leftover*, which stays in the queue and is stored ahead of any later message.
3. Messages enter the transcript in order of arrival, and at most one of them is unsynced, because a
   power cut can keep a line and lose the one before it.
4. A message enters the transcript only in its own turn, or once its run has ended. So recovery may
   take every unended run whose message is stored to be part of the head's turn.
5. A record keeps its message until the transcript has it durably. Only then does the run leave the
   queue, and only then may the session change transcript or branch.
6. Every ending goes through `Ending` and `_commit`. If the commit fails the run stays `Ending`, no
   turn starts, and the actor's loop calls `settle` until it succeeds.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import trio
from msgspec.structs import replace

from turnkeeper.errors import StorageError, TurnkeeperError
from turnkeeper.runs import machine, recovery
from turnkeeper.runs.machine import Effect, Ended, Ending, MessageEvent, Parked, Placement, Queued
from turnkeeper.runs.queue_policy import is_for_a_person, next_step, principal_of, waiting_of
from turnkeeper.runs.record import Outage, Outcome, RunRecord, failed_turn_of, said_outcome
from turnkeeper.runs.work import (
    AbortOrder,
    Edit,
    FollowUp,
    Retry,
    asks_for_a_reply,
    is_colleagues_reply,
)
from turnkeeper.runtime.actor import outcomes, waits
from turnkeeper.runtime.actor.children import ActiveTurn
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.actor.writer import TranscriptWriter
from turnkeeper.runtime.services.events import RunEnded, RunParked, RunResumed
from turnkeeper.runtime.services.slots import Slot
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage

logger = logging.getLogger(__name__)

_ENDINGS = (machine.Finish, machine.Abort)
_IN_TRANSCRIPT = (Placement.WRITTEN, Placement.STORED)
_NEEDS_NO_COPY = (Placement.STORED, Placement.NONE)


class RunQueue:
    """The runs that have not ended, and the leftovers. `stop_compaction` dismisses that child."""

    def __init__(
        self, session: SessionView, writer: TranscriptWriter, stop_compaction: Callable[[], None]
    ) -> None:
        self._session, self._writer, self._stop_compaction = session, writer, stop_compaction
        self._runs: list[LiveRun] = []
        self.turn: ActiveTurn | None = None

    # Looking

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[LiveRun]:
        return iter(self._runs)

    def find(self, run_id: str) -> LiveRun | None:
        return next((run for run in self._runs if run.id == run_id), None)

    @property
    def active(self) -> list[LiveRun]:
        """The runs that have no committed outcome, oldest first."""
        return [r for r in self._runs if not r.outcome and not isinstance(r.work, AbortOrder)]

    @property
    def abort_orders(self) -> list[LiveRun]:
        return [r for r in self._runs if not r.outcome and isinstance(r.work, AbortOrder)]

    @property
    def is_ending(self) -> bool:
        """Whether an outcome waits for its commit."""
        return Ending in [type(run.run_state.phase) for run in self._runs]

    @property
    def is_for_a_program(self) -> bool:
        """Whether this runtime lacks the code that the runs need. It may only abort them."""
        if not self._runs:
            return False
        records = (run.record for run in self.active)
        return recovery.are_for_a_program(records, has_code=self._session.services.has_code)

    @property
    def has_begun_a_message(self) -> bool:
        """Whether the transcript holds, or may hold, an entry that an active run resumes from."""
        untouched = (Placement.PENDING, Placement.NONE)
        return any(
            run.run_state.placement not in untouched or isinstance(run.work, FollowUp | Retry)
            for run in self.active
        )

    @property
    def unwritten_edit(self) -> Edit | None:
        """An accepted edit that has yet to cut the branch, as its own message is not stored."""
        unwritten = (*self._placed(Placement.PENDING), *self._placed(Placement.UNKNOWN))
        return next((run.work for run in unwritten if isinstance(run.work, Edit)), None)

    # Arriving

    async def accept(
        self, record: RunRecord, row: Row | None = None, cap: int | None = None
    ) -> LiveRun | RunRecord:
        """Commit a new run with any change to the row; or return the record that has its id."""
        record = _awaited_by(record, row or self._session.row)
        if earlier := await self._session.storage.accept(record, row, cap):
            return earlier
        self._runs.append(run := LiveRun(record))
        return run

    async def answer_at_once(
        self, record: RunRecord, outcome: Outcome, row: Row | None = None
    ) -> LiveRun:
        """Commit a slash command together with its answer, and with any change to the row."""
        storage, key = self._session.storage, self._session.key
        return await self._add(record, outcome, lambda saved: storage.commit(key, [saved], row))

    async def commit_move(
        self,
        move: Callable[[Sequence[RunRecord]], Awaitable[None]],
        row: Row | None,
        arrival: RunRecord | None = None,
        answer: Outcome | None = None,
    ) -> LiveRun | None:
        """Have `move` commit the session's next transcript, with the runs that now await it.

        `arrival` is the command that asked for the move, with its `answer`, or else the first
        message of the new transcript. Returns its run.
        """
        moved = {run: _awaited_by(_saved_again(run.record), row) for run in self._runs if row}
        if arrival is None:
            await move(list(moved.values()))
            added = None
        else:
            arrival = _awaited_by(arrival, row)
            added = await self._add(arrival, answer, lambda saved: move([*moved.values(), saved]))
        for run, record in moved.items():
            run.record = record
        return added

    async def _add(
        self,
        record: RunRecord,
        answer: Outcome | None,
        save: Callable[[RunRecord], Awaitable[None]],
    ) -> LiveRun:
        run = LiveRun(record)
        if answer is None:
            await save(record)
            self._runs.append(run)
            return run
        self._apply(run, machine.Finish(replace(answer, ended_at=self._session.clock.now_ms())))
        await save(ended := self._record_to_commit(run, ()))
        run.record = ended
        self._apply(run, machine.Commit())
        return run

    # The turn

    def next_turn(self) -> ActiveTurn | None:
        """Make the turn of the first active run, unless one is under way. The caller starts it."""
        if self.turn or self.is_ending or not (active := self.active):
            return None
        request, slots = active[0].request, self._session.services.slots
        slot = Slot(slots, principal_of(request), is_for_a_person=is_for_a_person(active[0].record))
        self.turn = ActiveTurn(active[0], slot)
        return self.turn

    async def isolate(self, turn: ActiveTurn) -> None:
        """Record that a crash suspect now runs alone, so that another crash convicts it."""
        await self._save(turn.leader, replace(turn.leader.record, isolated=True))

    async def start(self, turn: ActiveTurn) -> Outcome | None:
        """Start the turn, and work out which messages it answers. Repeating this does no harm.

        Returns an outcome if there is nothing to ask a model: the reply was stored before a crash,
        or the run was given up. This needs no lock, so runs that share a turn also share its
        failure to get one.
        """
        leader, record = turn.leader, turn.leader.record
        if isinstance(leader.run_state.phase, Queued):
            self._apply(leader, machine.Start())
            turn.started_at = self._session.clock.now_ms()
        tail: Sequence[Entry] = ()
        if leader.run_state.placement is not Placement.PENDING:
            tail = await self._read_tail()
        recovered = outcomes.stored_outcome(tail, record) if tail else None
        if record.given_up and not recovered:  # Runs that had joined it get their own turn.
            return recovery.interrupted(record.given_up, self._session.clock.now_ms())
        if leader.run_state.placement is Placement.PENDING:
            self._join(turn, self._collected(turn))
        elif tail:
            self._join(turn, [r for r in self.active if r.run_state.placement in _IN_TRANSCRIPT])
            turn.progress = outcomes.stored_progress(tail, record)
        if turn.progress.messages:
            opened = await self._session.storage.waits.opened_by(record.session_key, leader.id)
            turn.wait_ids = [wait.id for wait in opened]
        return recovered

    def quiet_at_ms(self, turn: ActiveTurn) -> int:
        """In `collect` mode, when the messages that the turn would answer stop being recent."""
        settings = self._session.queue_settings(turn.leader.request)
        return next_step(settings, None, [waiting_of(r.record) for r in self.active]).not_before_ms

    async def store_messages(self, turn: ActiveTurn) -> None:
        """Take the lock, and append the turn's messages. The turn's next append syncs them.

        A turn that resumes may first run a call that a crash left unsynced, so it syncs now.
        """
        await self._append_messages(turn.runs[-1], sync=bool(turn.progress.messages))

    async def steer(self, turn: ActiveTurn) -> None:
        """In `steer` mode, add the messages that have come meanwhile to the running turn."""
        settings = self._session.queue_settings(turn.leader.request)
        if settings.mode != "steer" or self.is_ending:
            return
        waiting = [run for run in self.active if run not in turn.runs]
        running = waiting_of(turn.leader.record)
        step = next_step(settings, running, [waiting_of(run.record) for run in waiting])
        self._join(turn, waiting[: step.take])
        if any(run.run_state.placement not in _IN_TRANSCRIPT for run in turn.runs[1:]):
            await self.store_messages(turn)

    def note_wait(self, turn: ActiveTurn, wait_id: str) -> None:
        if wait_id not in turn.wait_ids:
            turn.wait_ids.append(wait_id)

    async def park(self, turn: ActiveTurn, outage: Outage, until_ms: int) -> None:
        """This is stored for recovery and for other runtimes, but holds even if that fails."""
        leader = turn.leader
        await self._writer.release()
        with suppress(TurnkeeperError):
            await self._save(leader, replace(leader.record, parked_by=outage, isolated=False))
        self._apply(leader, machine.Park(Parked(outage.kind, outage.reason, until_ms)))

    async def resume(self, turn: ActiveTurn) -> None:
        with suppress(TurnkeeperError):
            await self._save(turn.leader, replace(turn.leader.record, parked_by=None))
        self._apply(turn.leader, machine.Resume())

    async def finish(
        self,
        turn: ActiveTurn,
        outcome: Outcome,
        closing: AssistantMessage | None = None,
        row_changes: Mapping[str, Any] | None = None,
    ) -> None:
        """End the turn's runs, with `closing` as its last message in the transcript.

        If a reply cannot be synced this raises with the turn still running, for it to try again.
        """
        now = self._session.clock.now_ms()
        outcome = replace(
            outcome, started_at=turn.started_at, ended_at=now, waits=tuple(turn.wait_ids)
        )
        await self._close(turn, outcome, closing, must_store=outcome.status != "error")
        turn.row_changes = row_changes or {}
        self._apply(turn.leader, machine.Finish(outcome))
        for joined in turn.runs[1:]:
            self._apply(joined, machine.Finish(outcomes.shared(outcome, turn.leader.id)))
        await self._commit()

    def _collected(self, turn: ActiveTurn) -> list[LiveRun]:
        if len(self._runs) == 1 or self.is_ending:
            return []
        settings, active = self._session.queue_settings(turn.leader.request), self.active
        return active[: next_step(settings, None, [waiting_of(r.record) for r in active]).take]

    def _join(self, turn: ActiveTurn, runs: Sequence[LiveRun]) -> None:
        for run in runs:
            if isinstance(run.run_state.phase, Queued):
                self._apply(run, machine.Join(turn.leader.id))
                turn.runs.append(run)

    # Ending from outside

    async def abort(self, runs: Sequence[LiveRun]) -> list[str]:
        """End active runs, with any that share a turn with them. Returns the ids of all those.

        If the commit raises, the runs are stopped all the same, and `settle` ends them later.
        """
        if not runs:
            return []
        turn, aborted = self.turn, Outcome("aborted", ended_at=self._session.clock.now_ms())
        if turn and any(run in turn.runs for run in runs):
            runs = [run for run in self.active if run in runs or run in turn.runs]
            await self._abort_turn(turn, aborted)
        for run in runs:
            self._apply(run, machine.Abort(aborted))
        await self._commit()
        with suppress(TurnkeeperError):  # The actor's loop tries again.
            await self.settle()
        if turn and turn.progress.messages and turn.leader in runs:
            with suppress(TurnkeeperError):
                await waits.tell_cancelled(self._session, turn.leader.id)
        return [run.id for run in runs if not is_colleagues_reply(run.work)]

    async def obey_abort_orders(self) -> None:
        for order in self.abort_orders:
            assert isinstance(order.work, AbortOrder)
            if order.work.run_id is None:
                self._stop_compaction()
            if isinstance(order.run_state.phase, Queued):
                earlier = self._runs[: self._runs.index(order)]
                named = [r for r in self.active if order.work.run_id in (None, r.id)]
                answer = outcomes.stop_outcome(await self.abort([r for r in named if r in earlier]))
                now = self._session.clock.now_ms()
                self._apply(order, machine.Finish(replace(answer, ended_at=now)))
            await self._commit()

    async def fail_all(self, outcome: Outcome) -> None:
        """After `interrupt`: end every run with this error, and leave the transcript alone."""
        for run in [*self.active, *self.abort_orders]:
            self._apply(run, machine.Finish(outcome))
        await self._commit()

    async def _abort_turn(self, turn: ActiveTurn, aborted: Outcome) -> None:
        leader, progress = turn.leader, turn.progress
        had_ended = isinstance(leader.run_state.phase, Ending)
        outcome = replace(
            aborted, text=leader.text, usage=progress.usage, started_at=turn.started_at
        )
        self._apply(leader, machine.Abort(outcome))
        self._stop_compaction()
        if not had_ended:
            closing = None
            if asks_for_a_reply(leader.work) and leader.request.respond:
                draft = progress.draft if leader.text else ""
                closing = outcomes.closing_message(
                    outcome, self._session.row, aborted.ended_at, draft
                )
            await self._close(turn, outcome, closing, must_store=False)

    # Committing

    async def settle(self) -> None:
        """Commit the outcomes that wait, then store the leftovers at the head of the queue.

        Raises if storage refuses, or at once if another process has the transcript.
        """
        if self.is_ending:
            await self._commit()
        if leftovers := list(takewhile(lambda run: run.outcome, self._runs)):
            try:
                await self._append_messages(leftovers[-1], sync=True)
            finally:
                await self.release_lock_if_idle()
            await self._commit()

    async def release_lock_if_idle(self) -> None:
        """The write lock is kept between appends only by a turn that holds a slot."""
        turn = self.turn
        if not (turn and turn.slot.is_held and not turn.dismissed):
            await self._writer.release()

    async def _commit(self) -> None:
        """One commit for every outcome that waits, and every leftover that is now stored."""
        session, turn = self._session, self.turn
        if turn and not isinstance(turn.leader.run_state.phase, Ending):
            turn = None
        records = {
            run: self._record_to_commit(run, turn.runs if turn and run in turn.runs else [run])
            for run in self._runs
            if isinstance(run.run_state.phase, Ending) or _is_finished(run)
        }
        await self.release_lock_if_idle()
        if not records:
            return
        started = trio.current_time()
        row = self._row_after(turn, records[turn.leader]) if turn else None
        await session.storage.commit(session.key, list(records.values()), row)
        session.services.statistics.commits.add_since(started)
        if turn:
            self._drop_turn(turn)
        ending = [run for run in records if not run.outcome]
        for run, record in records.items():
            run.record = record
        self._runs = [run for run in self._runs if run not in records or run.record.request]
        for run in ending:
            self._apply(run, machine.Commit())

    def _record_to_commit(self, run: LiveRun, together: Sequence[LiveRun]) -> RunRecord:
        """`together` has the runs that one retry would take up, leader first."""
        record, phase = run.record, run.run_state.phase
        if isinstance(phase, Ending):
            failed_turn = None
            if together and phase.outcome.status == "error":
                failed_turn = failed_turn_of(together[0].record, together[-1].record)
            record = replace(record, outcome=phase.outcome, failed_turn=failed_turn, parked_by=None)
        else:
            record = _saved_again(record)
        if run.run_state.placement in _NEEDS_NO_COPY:
            return replace(record, request=None, awaited_by=None)
        return _awaited_by(record, self._destination())

    def _row_after(self, turn: ActiveTurn, ended: RunRecord) -> Row | None:
        row = self._session.row
        if not (row and ended.outcome and asks_for_a_reply(ended.work)):
            return row  # Committing it unchanged still brings its cost up to date.
        return outcomes.row_after(row, turn.runs[-1].record, ended.outcome, **turn.row_changes)

    async def _save(self, run: LiveRun, record: RunRecord) -> None:
        await self._session.storage.commit(self._session.key, [record])
        run.record = record

    # The transcript

    def _destination(self) -> Row | None:
        """The row whose transcript gets the queue's messages, even if it was deleted by hand."""
        session = self._session
        if row := self._writer.opened_for or session.row:
            return row
        if session.agent_id not in session.services.config.agents:  # Its folder may be gone too.
            return None
        return next(filter(None, (run.record.awaited_by for run in reversed(self._runs))), None)

    async def _close(
        self,
        turn: ActiveTurn,
        outcome: Outcome,
        closing: AssistantMessage | None,
        *,
        must_store: bool,
    ) -> None:
        """Sync the turn's messages, then `closing`, and release the lock."""
        entry = None
        if closing:
            entry_id = outcome.message_id or self._session.clock.new_id()
            entry = Entry("message", entry_id, run_id=turn.leader.id, message=closing)
        append = partial(self._append_messages, turn.runs[-1], entry, sync=True, release=True)
        try:
            try:
                await append()
            except StorageError:  # It may have come after the write, which is not made twice.
                await append()
        except TurnkeeperError as error:
            if must_store:
                raise
            logger.debug("Messages of %s wait to be stored: %s", self._session.key, error)

    async def _append_messages(
        self, last: LiveRun, closing: Entry | None = None, *, sync: bool, release: bool = False
    ) -> None:
        """Append every pending message up to that of `last`, and then `closing`."""
        runs = self._runs[: self._runs.index(last) + 1]
        if (destination := self._destination()) is None:
            for run in runs:
                self._apply(run, MessageEvent.DISCARD)
            return
        if self._placed(Placement.UNKNOWN):
            await self._read_tail()
        self._writer.open(destination)
        pending = [run for run in runs if run.run_state.placement is Placement.PENDING]
        if pending and self._placed(Placement.WRITTEN):
            await self._append([], sync=True)
        for run in pending[:-1]:
            await self._append([run], sync=True)
        await self._append(pending[-1:], closing, sync=sync, release=release)

    async def _append(
        self,
        runs: Sequence[LiveRun],
        closing: Entry | None = None,
        *,
        sync: bool,
        release: bool = False,
    ) -> None:
        row = self._writer.opened_for
        entries = [outcomes.message_entry(_bound_for(run.record, row)) for run in runs]
        try:
            await self._writer.append(
                [*entries, closing] if closing else entries, sync=sync, release=release
            )
        except TurnkeeperError:
            for run in runs:
                self._apply(run, MessageEvent.DOUBT)
            raise
        for run in runs:
            self._apply(run, MessageEvent.WRITE)
        for run in self._placed(Placement.WRITTEN) if sync else ():
            self._apply(run, MessageEvent.SYNC)

    async def _read_tail(self) -> Sequence[Entry]:
        """Read back to before the queue's runs, and so learn where every unknown message is."""
        if (row := self._destination()) is None:
            return ()
        own = {run.id for run in self._runs}

        def reaches_an_earlier_run(tail: Sequence[Entry]) -> bool:
            return any(e.run_id and e.run_id not in own for e in tail if outcomes.is_request(e))

        session = self._session
        entries = (await session.storage.tail(session.key, row, reaches_an_earlier_run)).entries
        found = {entry.id for entry in entries}
        for run in self._placed(Placement.UNKNOWN):
            self._apply(
                run, MessageEvent.FIND if run.record.entry_id in found else MessageEvent.MISS
            )
        return entries

    def _placed(self, placement: Placement) -> list[LiveRun]:
        return [run for run in self._runs if run.run_state.placement is placement]

    # Crashes, and other runtimes

    def interrupt(self) -> None:
        """Trust only storage and the transcript from here, as a restarted process does."""
        self._stop_compaction()
        for run in self._runs:
            self._apply(run, machine.Interrupt())
        if self.turn:
            self._drop_turn(self.turn)

    def doubt_messages(self) -> None:
        """The row names another transcript now, so what was known of each message is void."""
        for run in self._runs:
            self._apply(run, MessageEvent.DOUBT)

    async def replace_runs(self, records: Sequence[RunRecord], placement: Placement) -> None:
        """Make the queue that of storage. Runs that are new here have their messages so placed."""
        session, stored = self._session, {record.run_id for record in records}
        for run in self._runs:
            if run.id not in stored and not run.outcome:
                ended = await session.storage.find_run(session.key, run.id)
                erased = Outcome("aborted", ended_at=session.clock.now_ms())
                self.hear_of_end(run, (ended and ended.outcome) or erased)
        known = {run.id: run for run in self._runs}
        self._runs = [known.get(record.run_id) or LiveRun(record, placement) for record in records]
        for run, record in zip(self._runs, records, strict=True):
            if record.outcome:
                self.hear_of_end(run, record.outcome)
            run.record = record

    def take_up(self, records: Sequence[RunRecord]) -> None:
        """Fill an empty queue with the runs that an earlier process left unfinished."""
        self._runs = [LiveRun(record, Placement.UNKNOWN) for record in records]

    async def count_crash(self) -> None:
        """The process that had these runs has died. Count that, before any of them is resumed."""
        session, services = self._session, self._session.services
        before = [run.record for run in self._runs]
        records = recovery.recovered(before, services.config.agents, session.clock.now_ms())
        if not records or self.is_for_a_program:
            return
        await session.storage.commit(session.key, records)
        for run, record in zip(self._runs, records, strict=True):
            if outage := run.record.parked_by:
                services.outages.expect(outage)
            run.record = record
            if record.outcome and not run.outcome:
                self._apply(run, machine.Finish(record.outcome))
                self._apply(run, machine.Commit())

    async def record_clean_stop(self) -> None:
        """The runtime is stopping in good order, which is no reason to suspect the first run."""
        if (active := self.active) and not self.is_for_a_program:
            await self._save(active[0], replace(active[0].record, after_clean_stop=True))

    def hear_of_end(self, run: LiveRun, outcome: Outcome) -> None:
        """Another runtime has ended a run that this one was watching."""
        if not run.outcome:
            run.record = replace(run.record, outcome=outcome)
        self._apply(run, machine.EndElsewhere(outcome))
        if self.turn and self.turn.leader is run:
            self._drop_turn(self.turn)

    # The machine

    def _apply(self, run: LiveRun, event: machine.Event) -> None:
        if isinstance(event, _ENDINGS) and is_colleagues_reply(run.work):
            event = replace(
                event, outcome=said_outcome(run.record, run.request.text, event.outcome)
            )
        run.run_state, effects = machine.step(run.run_state, event)
        for effect in effects:
            self._carry_out(effect, run)

    def _carry_out(self, effect: Effect, run: LiveRun) -> None:
        session, services = self._session, self._session.services
        match effect, run.run_state.phase:
            case Effect.STOP_TURN, _:
                if self.turn and self.turn.leader is run:
                    self.turn.dismiss()
                if run.parked:
                    run.show_parked(None)
            case Effect.TELL_ENDED, Ended(outcome):
                with run.ending(outcome):
                    if run.is_chat:
                        services.statistics.count_run(run.record, run.request.origin, outcome)
                        session.publish(RunEnded(session.key, run.id, outcome, run.request.origin))
            case Effect.REPEAT_ENDED, Ended(outcome):
                with run.ending(outcome):
                    if run.is_chat:
                        ended = RunEnded(session.key, run.id, outcome, run.request.origin)
                        services.events.repeat(ended)
            case Effect.TELL_PARKED, Parked(kind, reason, until_ms):
                logger.info("Run %r of %s waits for a model. %s", run.id, session.key, reason)
                run.show_parked(event := RunParked(session.key, run.id, kind, reason, until_ms))
                session.publish(event)
            case Effect.TELL_RESUMED, _:
                run.show_parked(None)
                session.publish(RunResumed(session.key, run.id))

    def _drop_turn(self, turn: ActiveTurn) -> None:
        turn.between_calls.set()
        self.turn = None


def _is_finished(run: LiveRun) -> bool:
    return isinstance(run.run_state.phase, Ended) and run.run_state.placement in _NEEDS_NO_COPY


def _saved_again(record: RunRecord) -> RunRecord:
    """A run that has ended was delivered then, and must not be again."""
    return replace(record, reply_to=None) if record.outcome else record


def _awaited_by(record: RunRecord, row: Row | None) -> RunRecord:
    """`record`, naming the transcript that its message must reach."""
    if not (row and record.request):
        return record
    place = Row(session_id=row.session_id, session_file=row.session_file)
    return replace(_bound_for(record, row), awaited_by=place)


def _bound_for(record: RunRecord, row: Row | None) -> RunRecord:
    """If a row was deleted by hand and made anew, an edit has no entry there to go back to."""
    work, awaited = record.work, record.awaited_by
    if isinstance(work, Edit) and row and awaited and awaited.session_id != row.session_id:
        return replace(record, work=Edit(work.replaced_id))
    return record
