"""Following one run's events, for a response that streams it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from turnkeeper.http.exchange import KEEP_ALIVE_SECONDS
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.services import events
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import UserMessage

GATHER_SECONDS = 0.05
"""Once text has come, updates are this far apart, so that a fast model's tokens share a write."""


class RunWatch:
    """What the runtime's events have told of one run since the watch began."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.text = ""
        """The reply so far. A retry shortens it."""
        self.entries: dict[str, Entry] = {}
        """The stored entries of the run's reply, by id, oldest first."""
        self.progress: dict[str, str] = {}
        """The latest report of each tool, by call id."""
        self.parked: str | None = None
        """The kind of the outage that the run is waiting out, if there is one."""
        self.outcome: Outcome | None = None
        self.changes = 0
        """Counts the changes of all but the text."""
        self._has_news = True
        self._sleeper = trio.lowlevel.ParkingLot()
        self._is_gathering = False
        self._quiet_until = -math.inf

    def take(self, event: events.Event) -> None:
        match event:
            case events.TextStreamed(run_id=self.run_id):
                self.show(event.text)
                return
            case events.EntryStored(entry=Entry(run_id=self.run_id, message=UserMessage())):
                return
            case events.EntryStored(entry=Entry(run_id=self.run_id)):
                self.entries[event.entry.id] = event.entry
            case events.ToolProgressed(run_id=self.run_id):
                self.progress[event.tool_call_id] = event.text
            case events.RunParked(run_id=self.run_id):
                self.parked, self.text = event.kind, ""
            case events.RunResumed(run_id=self.run_id):
                self.parked = None
            case _:
                return
        self.changes += 1
        self._wake()

    def show(self, text: str) -> None:
        """Take the reply so far. A turn that publishes no events calls this itself."""
        self.text = text
        self._wake()

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._sleeper.unpark()

    def _wake(self) -> None:
        self._has_news = True
        if not self._is_gathering:
            self._sleeper.unpark()

    async def wait_for_end(self, run: Run) -> None:
        """Set `outcome` when `run` ends. Raises `UnavailableError` if the runtime stops first."""
        self.end(await run.outcome())

    async def wait_for_outcome(self) -> Outcome:
        """As `wait`, for a response that has no use for news."""
        self._is_gathering = True
        while not self.outcome:
            await self._sleeper.park()
        return self.outcome

    async def wait(self) -> Outcome | None:
        """Return the outcome; or `None` when there is news, and after `KEEP_ALIVE_SECONDS`."""
        if not (self._has_news or self.outcome):
            with trio.move_on_after(KEEP_ALIVE_SECONDS):
                await self._sleeper.park()
        if not self.outcome and trio.current_time() < self._quiet_until:
            self._is_gathering = True
            with trio.move_on_at(self._quiet_until):
                await self._sleeper.park()
            self._is_gathering = False
        if self._has_news and self.text:
            self._quiet_until = trio.current_time() + GATHER_SECONDS
        self._has_news = False
        return self.outcome


class RunWatches:
    """One listener of the runtime for all streams, so that an event costs the same with many."""

    def __init__(self, source: events.Events) -> None:
        self._source = source
        self._by_session: dict[str, list[RunWatch]] = {}

    def __call__(self, event: events.Event) -> None:
        for watch in self._by_session.get(event.session_key, ()):
            watch.take(event)

    @contextmanager
    def watch(self, session_key: str, run_id: str) -> Iterator[RunWatch]:
        """Watch a run within a block. The run need not exist yet."""
        watch = RunWatch(run_id)
        self._by_session.setdefault(session_key, []).append(watch)
        try:
            with self._source.subscribed(session_key):
                yield watch
        finally:
            self._by_session[session_key].remove(watch)
            if not self._by_session[session_key]:
                del self._by_session[session_key]
