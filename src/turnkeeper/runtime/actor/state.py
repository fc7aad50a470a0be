"""What one session's actor owns. Only its letters change it; its child tasks post letters."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import trio

from turnkeeper.config.schema import AgentConfig, QueueConfig
from turnkeeper.errors import InvalidRequestError, RunAbortedError, WritesRefusedError
from turnkeeper.runs.queue_policy import queue_settings
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.events import EntryStored, RowChanged
from turnkeeper.runtime.services.mailbox import Mailbox
from turnkeeper.runtime.services.shared import Services
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row, new_row
from turnkeeper.storage.interface import Transcript
from turnkeeper.storage.lock_wait import when_unlocked
from turnkeeper.transcript.entries import Entry
from turnkeeper.turn.progress import Progress

T = TypeVar("T")

REFUSED_PAUSE_SECONDS = 0.5


class Child:
    """A task of the actor's. Once it is dismissed, its letters are dropped."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.dismissed = False

    def dismiss(self) -> None:
        self.dismissed = True
        self.scope.cancel()


class ActiveTurn(Child):
    def __init__(self, run: LiveRun) -> None:
        super().__init__()
        self.run = run
        self.runs = [run]
        """With those that it answers as well."""
        self.started_at: int | None = None
        self.progress = Progress()
        self.between_calls = trio.Event()
        self.between_calls.set()
        self.closed = False
        """Its last message is in the transcript."""


class Chore(Child):
    """A memory flush, a summary, or one after the other."""

    def __init__(self) -> None:
        super().__init__()
        self.has_summary = False
        self.finished = trio.Event()


class SessionState:
    def __init__(self, key: str, services: Services) -> None:
        self.key, self.services = key, services
        self.storage, self.clock = services.storage, services.clock
        self.agent_id = keys.agent_of(key)
        self.ownership = services.storage.ownership
        self.publish = services.events.publish
        self.mailbox = Mailbox(services.alarms)
        self.queue: list[LiveRun] = []
        """In order of arrival, the runs that have not ended or whose message is not stored."""
        self.turn: ActiveTurn | None = None
        self.chore: Chore | None = None
        self.nursery: trio.Nursery
        self.rotation_due = False
        self.rotated_bytes = 0
        self.summary_failed_at: tuple[int, float] | None = None
        """The size of the context, and the time."""
        self.open: tuple[Row, Transcript] | None = None
        """The transcript, and the row that named it."""
        self.notes_found: tuple[object, bool] | None = None
        """When `setup` last looked for private notes, and whether there were any."""
        self.is_warm = False
        """It knows more than its row, so it is worth keeping while idle."""

    @property
    def agent(self) -> AgentConfig:
        if agent := self.services.config.agents.get(self.agent_id):
            return agent
        raise InvalidRequestError(f"There is no agent {self.agent_id!r} in the config.")

    @property
    def is_owner(self) -> bool:
        return self.ownership.owns(self.key)

    @property
    def row(self) -> Row | None:
        return self.storage.own_row(self.key)

    @property
    def writing_to(self) -> Row | None:
        """The row whose transcript is ours. One deleted by hand still gets what it is owed."""
        if row := self.open[0] if self.open else self.row:
            return row
        if self.agent_id not in self.services.config.agents:  # Its folder may be gone too.
            return None
        return next(filter(None, (run.record.owed_to for run in reversed(self.queue))), None)

    def row_or_new(self) -> Row:
        return self.row or new_row(self.clock.new_id(), self.clock.now_ms())

    @property
    def transcript(self) -> Transcript:
        if self.open is None:
            if (row := self.writing_to) is None:
                raise InvalidRequestError(f"There is no session {self.key!r}.")
            self.open, self.is_warm = (row, self.storage.transcript(self.key, row)), True
        return self.open[1]

    @property
    def unended(self) -> list[LiveRun]:
        return [run for run in self.queue if run.record.outcome is None]

    def queue_settings(self, run: LiveRun) -> QueueConfig:
        channel = run.request.route.channel if run.request.route else keys.channel_of(self.key)
        return queue_settings(self.services.config.messages.queue, self.row, channel)

    # For letters

    async def append(
        self, entries: Sequence[Entry], *, sync: bool = True, release: bool = False
    ) -> Sequence[Entry]:
        started = trio.current_time()
        stored = await self.transcript.append(entries, sync=sync, release=release)
        if sync:
            self.services.statistics.transcript_syncs.add_since(started)
        for entry in stored:
            self.publish(EntryStored(self.key, entry))
        return stored

    async def save(self, row: Row, reason: str) -> None:
        await self.storage.commit(self.key, row=row)
        self.publish(RowChanged(self.key, reason))

    def stop_chore(self) -> None:
        if self.chore:
            self.chore.dismiss()
            self.chore = None

    def forget_work(self) -> None:
        """Trust only the journal and the transcript from here, as a restarted process does."""
        self.stop_chore()
        if self.turn:
            self.turn.dismiss()
            self.turn = None
        for run in self.queue:
            run.in_doubt = True

    async def release(self) -> None:
        if self.open:
            await self.open[1].release()

    async def release_if_idle(self) -> None:
        if self.turn is None:
            await self.release()

    async def close_transcript(self) -> None:
        await self.release()
        self.open, self.rotation_due, self.summary_failed_at = None, False, None

    async def when_unlocked(self, attempt: Callable[[], Awaitable[T]]) -> T:
        timeout_ms = self.services.config.session.write_lock.acquire_timeout_ms
        counted = self.services.statistics
        try:
            return await when_unlocked(attempt, timeout_ms, partial(counted.found_busy, self.key))
        finally:
            counted.stopped_waiting(self.key)

    # For children

    async def ask(self, child: Child, step: Callable[[], Awaitable[T]]) -> T:
        async def unless_dismissed() -> T:
            if child.dismissed:
                raise RunAbortedError
            return await step()

        return await self.mailbox.post(unless_dismissed, urgent=True).wait()

    async def write(self, child: Child, step: Callable[[], Awaitable[T]]) -> T:
        """`ask`, waiting for the write lock and for storage while the actor is free."""
        while True:
            try:
                return await self.when_unlocked(partial(self.ask, child, step))
            except WritesRefusedError:
                await trio.sleep(REFUSED_PAUSE_SECONDS)
