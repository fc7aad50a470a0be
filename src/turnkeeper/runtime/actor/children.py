"""The actor's record of each of its two child tasks: the turn, and the compaction."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
import trio

from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.services.slots import Slot
from turnkeeper.turn.progress import Progress


class Child:
    """A task that does slow work for the actor.

    Dismissing a child cancels it, and drops whatever it still asks of the actor. Nothing waits for
    a dismissed child, so a tool that ignores cancellation cannot hold up a reset.
    """

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.dismissed = False

    def dismiss(self) -> None:
        self.dismissed = True
        self.scope.cancel()


class Setback(msgspec.Struct, frozen=True):
    """A model call that failed."""

    model: str
    cause: str


class ActiveTurn(Child):
    """The work on the run at the head of the queue, until that run's outcome is committed.

    Three things cancel its one `scope`: dismissal, its time limit, and a pause.
    """

    def __init__(self, leader: LiveRun, slot: Slot) -> None:
        super().__init__()
        # `RunQueue` writes these.
        self.leader = leader
        self.runs = [leader]
        """The leading run, then the runs that were collected or steered into this turn."""
        self.started_at: int | None = None
        self.wait_ids: list[str] = []
        """The waits that its tool calls have opened."""
        self.row_changes: Mapping[str, Any] = {}
        """What the finished turn measured, to be committed with its outcome."""
        # The turn's task writes these, and the actor only reads them.
        self.slot = slot
        self.progress = Progress()
        self.between_calls = trio.Event()
        """Set while no model call is under way, so that a summary may be stored."""
        self.between_calls.set()
        self.model: str | None = None
        """The model that was asked last."""
        self.heard_at = 0.0
        """When it was asked, or last wrote, by trio's clock."""
        self.setbacks: list[Setback] = []
        """The calls that have failed since the turn last stored a message."""
        self.until_paused: set[trio.CancelScope] = set()
        """The scopes in which the turn waits for a model or a sub-agent. A pause cancels them."""
        self.was_paused = False
        """Whether it was a pause that cancelled `scope`."""

    def pause(self) -> None:
        """A person has taken over. A tool that is running is left to finish."""
        self.was_paused |= self.scope in self.until_paused
        for scope in self.until_paused:
            scope.cancel()

    @contextmanager
    def unless_paused(self) -> Iterator[trio.CancelScope]:
        """A scope that is cancelled if a person takes the session over."""
        with trio.CancelScope() as scope:
            self.until_paused.add(scope)
            try:
                yield scope
            finally:
                self.until_paused.discard(scope)


class CompactionTask(Child):
    """A memory flush, a summary, or one after the other."""

    def __init__(self) -> None:
        super().__init__()
        self.has_summary = False
        """The summary is written, and waits for a gap between the turn's model calls."""
        self.finished = trio.Event()
