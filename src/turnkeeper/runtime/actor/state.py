"""What one session's actor owns.

The actor takes *steps*, short async functions of this state, from its mailbox one at a time. Only
steps change the state. The child tasks never see it: they get a port, whose methods are steps.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import trio

from turnkeeper.runtime.actor.children import CompactionTask
from turnkeeper.runtime.actor.run_queue import RunQueue
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.actor.writer import TranscriptWriter
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.runtime.services.mailbox import Mailbox
from turnkeeper.runtime.services.shared import Services
from turnkeeper.sessions.rows import Row, is_paused
from turnkeeper.storage.lock_wait import when_unlocked

T = TypeVar("T")


class FailedSummary(NamedTuple):
    context_tokens: int
    at: float


class Ask(Protocol):
    def __call__(
        self, key: str, step: Callable[["SessionState"], Awaitable[T]]
    ) -> Awaitable[T]: ...


class SessionState(SessionView):
    def __init__(self, key: str, services: Services, ask_another: Ask) -> None:
        super().__init__(key, services)
        self.ask_another = ask_another
        """Has another session's actor take a step. No step calls it, so no two actors deadlock."""
        self.mailbox = Mailbox(services.alarms)
        self.nursery: trio.Nursery
        """Where the child tasks run. The actor's loop opens it."""
        self.writer = TranscriptWriter(self)
        self.queue = RunQueue(self, self.writer, self.stop_compaction)
        self.compaction: CompactionTask | None = None
        self.failed_summary: FailedSummary | None = None
        self.rotation_due = False
        """A summary is stored, and the session moves to a shorter file at the next quiet moment."""
        self.rotated_bytes = 0
        """The size of the file that the last rotation made."""
        self.expects_more = True
        """False if only a timer woke the session. Its actor then leaves as soon as it is idle."""

    async def save(self, row: Row, reason: str) -> None:
        await self.storage.commit(self.key, row=row)
        self.publish(RowChanged(self.key, reason))

    async def abort(self, run_id: str | None = None) -> list[str]:
        """End one run, or else all runs and any compaction. Returns the ids of those that ended."""
        if run_id is None:
            self.stop_compaction()
        return await self.queue.abort([r for r in self.queue.active if run_id in (None, r.id)])

    def stop_models_if_paused(self) -> None:
        """A tool that is running is left to finish, and the turn ends after it."""
        if (turn := self.queue.turn) and is_paused(self.row):
            turn.pause()

    def stop_compaction(self) -> None:
        if self.compaction:
            self.compaction.dismiss()
            self.compaction = None

    async def close_transcript(self) -> None:
        await self.writer.close()
        self.rotation_due, self.failed_summary = False, None

    async def when_unlocked(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while another writer has the transcript, up to `acquireTimeoutMs`."""
        timeout_ms = self.services.config.session.write_lock.acquire_timeout_ms
        counted = self.services.statistics
        try:
            return await when_unlocked(attempt, timeout_ms, partial(counted.found_busy, self.key))
        finally:
            counted.stopped_waiting(self.key)
