"""What those who wait for a run can see of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.tasks import Answer


class RunFeed:
    """The streamed text, the cause of any wait, and the end. None of it is the run's state."""

    def __init__(self, session_key: str, run_id: str) -> None:
        self.session_key, self.id = session_key, run_id
        self.asked: Request | None = None
        self.text = ""
        self.parked: RunParked | None = None
        self.outcome: Outcome | None = None
        self.ended: Answer[Outcome] = Answer()
        self.changed = trio.lowlevel.ParkingLot()
        """Woken by each of the methods below."""
        self.watchers: set[Callable[[], None]] = set()
        """Called by them too, for those who wait in other threads. Any thread may add one."""

    def has_ended(self) -> bool:
        return self.ended.given

    def show(self, text: str) -> None:
        self.text = text
        self._tell()

    def show_parked(self, parked: RunParked | None) -> None:
        self.parked = parked
        self._tell()

    @contextmanager
    def ending(self, outcome: Outcome) -> Iterator[None]:
        """End after the block, in which listeners are told. Other threads see an end at once."""
        self.outcome, self.parked = self.outcome or outcome, None
        try:
            yield
        finally:
            self.end(outcome)

    def end(self, outcome: Outcome | Exception) -> None:
        """An exception means that the outcome will not be known here. The first end stands."""
        if isinstance(outcome, Outcome):
            self.outcome = self.outcome or outcome
            self.ended.give(outcome)
        else:
            self.ended.fail(outcome)
        self.show_parked(None)

    def _tell(self) -> None:
        if self.changed:
            self.changed.unpark_all()
        for watcher in self.watchers.copy() if self.watchers else ():
            watcher()
