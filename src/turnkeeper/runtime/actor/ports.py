"""All that a child task may do to its session.

A child reads through its port at any time. Each method that changes something is a step, which the
actor's mailbox puts in line with all others. Waiting for the write lock or for room on the disk
happens in the child, between steps, and so never keeps the actor from an abort.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio
from msgspec.structs import replace

from turnkeeper.compaction.job import Job, Summary
from turnkeeper.errors import (
    RunAbortedError,
    SessionBusyError,
    TurnkeeperError,
    WritesRefusedError,
)
from turnkeeper.runs.machine import Placement
from turnkeeper.runs.record import Outage, Outcome
from turnkeeper.runs.waits import Wait, WaitingCall
from turnkeeper.runs.work import Edit, asks_for_a_reply
from turnkeeper.runtime.actor import lifecycle, outcomes, summaries, transcripts, waits
from turnkeeper.runtime.actor.children import ActiveTurn, Child, CompactionTask
from turnkeeper.runtime.actor.state import FailedSummary, SessionState
from turnkeeper.runtime.actor.subagents import Relatives
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage

T = TypeVar("T")

REFUSED_PAUSE_SECONDS = 0.5


class _Port:
    def __init__(self, state: SessionState, child: Child) -> None:
        self._state, self._child = state, child
        self.session: SessionView = state
        self.scope = child.scope
        """The child's task runs inside this, which dismissal cancels."""

    async def ask(self, step: Callable[[], Awaitable[T]], *, in_scope: bool = True) -> T:
        """Take `step` as one of the actor's. Raises `RunAbortedError` if the child was dismissed.

        `in_scope` is false once the child's task has left `scope`.
        """

        def unless_dismissed() -> Awaitable[T]:
            if self._child.dismissed:
                raise RunAbortedError
            return step()

        return await self._state.mailbox.take(unless_dismissed, shield=in_scope)

    async def _write(self, step: Callable[[], Awaitable[T]], *, in_scope: bool = True) -> T:
        """`ask`, again and again while the transcript is locked or storage has no room."""
        while True:
            try:
                try:
                    return await self.ask(step, in_scope=in_scope)
                except SessionBusyError:
                    pass
                return await self._state.when_unlocked(partial(self.ask, step, in_scope=in_scope))
            except WritesRefusedError:
                await trio.sleep(REFUSED_PAUSE_SECONDS)


class TurnPort(_Port):
    """The port of the task that takes the first run of the queue to its outcome."""

    def __init__(self, state: SessionState, turn: ActiveTurn) -> None:
        super().__init__(state, turn)
        self.turn, self.run, self._queue = turn, turn.leader, state.queue
        self.compactions, self.relatives = Compactions(state), Relatives(state, turn)

    @property
    def context(self) -> Context:
        return self._state.writer.transcript.context

    def seconds_until_quiet(self) -> float:
        """In `collect` mode, how much longer to wait for more messages before the turn begins."""
        settings = self.session.queue_settings(self.run.request)
        if settings.mode != "collect" or self.run.run_state.placement is not Placement.PENDING:
            return 0
        left_ms = self._queue.quiet_at_ms(self.turn) - self.session.clock.now_ms()
        return min(left_ms, settings.debounce_ms) / 1000

    async def isolate(self) -> None:
        await self._write(partial(self._queue.isolate, self.turn))

    async def begin(self) -> Outcome | None:
        """Take the lock and store the message. Returns the outcome, if no work is left to do."""
        return await self._write(self._begin)

    async def take_in_steering(self) -> None:
        """Call this between model calls."""
        if len(self._queue) > 1:
            await self._write(partial(self._queue.steer, self.turn))

    async def append(self, entry: Entry) -> None:
        """Durable on return. A turn that has given up its slot keeps no lock afterwards."""
        writer, slot = self._state.writer, self.turn.slot
        await self._write(lambda: writer.append([entry], release=not slot.is_held))

    async def change_branch(self, entry: Entry, leaf_id: str | None) -> bool:
        """Append an entry that moves the leaf; or return `False` if `leaf_id` is not the leaf."""
        return await self._write(partial(lifecycle.change_branch, self._state, entry, leaf_id))

    async def open_wait(self, call: WaitingCall) -> Wait:
        """Raises `ToolError` if the session has too many."""

        async def step() -> Wait:
            wait = await waits.open_wait(self._state, self.run.record, call)
            self._queue.note_wait(self.turn, wait.id)
            return wait

        return await self._write(step)

    async def note_wait(self, wait_id: str) -> None:
        """Name a wait that a sub-agent has opened in this run's outcome."""

        async def step() -> None:
            self._queue.note_wait(self.turn, wait_id)

        await self.ask(step)

    async def fail_wait(self, wait: Wait, reason: str) -> None:
        await self._write(partial(waits.fail_wait, self._state, wait, reason))

    async def start_follow_up(self, wait_id: str, runs_the_tool: bool) -> bool:
        """Returns `True` only once for a wait, whatever crashes in between."""
        table = self._state.storage.waits
        return await self._write(partial(table.start, wait_id, runs_the_tool=runs_the_tool))

    def give_up_slot(self) -> None:
        """Let others have the slot, the lock and the open files, until `take_slot`."""
        if self.turn.slot.is_held:
            self.turn.slot.give_back()
            self._state.mailbox.wake(self._queue.release_lock_if_idle)

    async def take_slot(self) -> None:
        """After `give_up_slot`. Also read what other writers have appended meanwhile."""
        await self.turn.slot.take()
        await self.lock()

    async def lock(self) -> None:
        await self._write(lambda: self._state.writer.transcript.lock())

    async def park(self, outage: Outage, until_ms: int) -> None:
        self.turn.slot.give_back()
        await self.ask(partial(self._queue.park, self.turn, outage, until_ms))

    async def park_with(self, child: RunParked | None) -> None:
        """Be parked for the reason that a sub-agent is, or with `None` no longer."""

        async def step() -> None:
            if child and not self.run.parked:
                outage = Outage((), child.kind, child.reason)
                await self._queue.park(self.turn, outage, child.until_ms)
            elif self.run.parked and not child:
                await self._queue.resume(self.turn)

        await self.ask(step)

    async def resume(self) -> None:
        await self.ask(partial(self._queue.resume, self.turn))

    async def finish(
        self,
        outcome: Outcome,
        reply: AssistantMessage | None = None,
        row_changes: Mapping[str, Any] | None = None,
        afterwards: Callable[[], None] | None = None,
    ) -> None:
        """End the turn, from outside its `scope`. `afterwards` is called in the same step."""

        async def step() -> None:
            await self._queue.finish(self.turn, outcome, reply, row_changes)
            await summaries.rotate_if_due(self._state)
            if afterwards:
                afterwards()

        await self._write(step, in_scope=False)

    async def fail(self, error: Exception) -> None:
        """End the turn with an error. If the commit fails, the actor's loop repeats it."""
        if self.turn.dismissed:
            return
        outcome, closing = outcomes.failure(error, self.turn.progress.usage), None
        if asks_for_a_reply(self.run.work) and not isinstance(error, SessionBusyError):
            now = self.session.clock.now_ms()
            closing = outcomes.closing_message(outcome, self.session.row, now)
        with suppress(TurnkeeperError):
            await self.finish(outcome, closing)

    async def _begin(self) -> Outcome | None:
        state, queue = self._state, self._queue
        if state.row is None:  # It was deleted by hand while the runtime was down.
            await state.abort()
            raise RunAbortedError
        if outcome := await queue.start(self.turn):
            return outcome
        await queue.settle()
        if self.run.run_state.placement is Placement.PENDING:
            await transcripts.reset_if_expired(state, self.run)
        await queue.store_messages(self.turn)
        if isinstance(self.run.work, Edit):  # Its message began another branch, so read that.
            await state.writer.transcript.lock()
        return None


class Compactions:
    """What decides whether a session needs a compaction, and the way to start one."""

    def __init__(self, state: SessionState) -> None:
        self._state = state

    @property
    def under_way(self) -> CompactionTask | None:
        return self._state.compaction

    @property
    def last_failure(self) -> FailedSummary | None:
        return self._state.failed_summary

    @property
    def transcript_bytes(self) -> int | None:
        """`None` if the transcript is not open, as just after a rotation."""
        writer = self._state.writer
        return writer.transcript.size_bytes if writer.opened_for else None

    @property
    def rotated_bytes(self) -> int:
        return self._state.rotated_bytes

    def start(self, work: Callable[["CompactionPort"], Awaitable[None]]) -> None:
        """Run `work` in a child task of its own. Only a step may call this."""
        state = self._state
        state.compaction = task = CompactionTask()
        state.nursery.start_soon(work, CompactionPort(state, task))


class CompactionPort(_Port):
    """The port of the task that flushes memory and writes a summary."""

    def __init__(self, state: SessionState, task: CompactionTask) -> None:
        super().__init__(state, task)
        self._task = task

    async def record_flush(self, succeeded: bool) -> None:
        await self._write(partial(summaries.record_flush, self._state, succeeded))

    async def store_summary(self, job: Job, summary: Summary, entry_id: str) -> Summary:
        """Wait for a gap between the turn's model calls, and store the summary there."""
        state = self._state

        async def step() -> Summary | None:
            self._task.has_summary = True
            if stored := await summaries.splice(state, job, summary, entry_id):
                state.compaction = None  # It is done, so the rotation has nothing to cancel.
                await summaries.rotate_if_due(state)
            return stored

        while not (stored := await self._write(step)):
            if turn := state.queue.turn:
                await turn.between_calls.wait()
        return stored

    async def rotate(self) -> None:
        """Move to a file that holds only the context, at the next quiet moment."""

        async def step() -> None:
            self._state.rotation_due = True
            await summaries.rotate_if_due(self._state)

        await self.ask(step)

    def start_soon(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run follow-up work that nobody waits for, and that an abort does not cancel."""
        self._state.nursery.start_soon(work)

    async def end(
        self, failed_tokens: int | None, if_idle: Callable[[], None] | None, cause: str | None
    ) -> None:
        """The task's last call, whether or not it was dismissed.

        `failed_tokens` is the size of the context that it failed on, and `cause` is what
        operators are told of that. The actor calls `if_idle` unless a turn is under way, or the
        task was dismissed.
        """
        state, task = self._state, self._task

        async def step() -> None:
            if state.compaction is task:
                state.compaction = None
            task.finished.set()
            if failed_tokens is not None and not task.dismissed:
                state.failed_summary = FailedSummary(failed_tokens, trio.current_time())
            if if_idle and not (task.dismissed or state.queue.turn):
                if_idle()
            if (failed_tokens is not None or task.dismissed) and state.is_owner and state.row:
                row = state.row  # Even unchanged, a commit adds the cost of the task's calls.
                if cause and not task.dismissed:
                    row = replace(row, compaction_error=cause)
                await state.storage.commit(state.key, row=row)

        with suppress(TurnkeeperError):
            await state.mailbox.wake(step).wait()
