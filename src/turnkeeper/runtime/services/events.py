"""What a runtime tells those who listen. Only `RunEnded` and `RowChanged` are promises."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

import msgspec
import trio

from turnkeeper.runs.record import Origin, Outcome
from turnkeeper.runs.waits import Wait
from turnkeeper.storage.ownership import Subscriptions
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import ToolCall, ToolResultMessage

logger = logging.getLogger(__name__)

_ECHO_SECONDS = 60


class _Event(msgspec.Struct, frozen=True, tag=True):
    session_key: str


class RunStarted(_Event, frozen=True):
    """A run's turn has begun, in the transcript `session_id`. After a crash it is told again."""

    run_id: str
    session_id: str
    origin: Origin


class TextStreamed(_Event, frozen=True):
    """The model has written more of a reply. This is a preview: `RunEnded` has the reply."""

    run_id: str
    text: str
    """All of the reply so far. A retry takes back the text of the attempt that failed."""


class ToolStarted(_Event, frozen=True):
    """The model has called a tool, and the `call` is stored."""

    run_id: str
    call: ToolCall


class ToolProgressed(_Event, frozen=True):
    """A tool has called `context.progress`."""

    run_id: str
    tool_call_id: str
    """The `call.id` of its `ToolStarted`."""
    tool_name: str
    text: str
    done: float | None
    total: float | None


class ToolFinished(_Event, frozen=True):
    """A tool call's `result` is stored."""

    run_id: str
    result: ToolResultMessage


class FellBack(_Event, frozen=True):
    """The model `from_model` has failed with an error of this `kind`, and the next one is asked."""

    run_id: str
    from_model: str
    kind: str
    reason: str


class RunParked(_Event, frozen=True):
    """Every model that could answer the run is out. The run, and those behind it, wait."""

    run_id: str
    kind: str
    """That of the model's error, such as `overloaded` or `unreachable`."""
    reason: str
    """The error's message. It names the model and its address, so it is for operators."""
    until_ms: int
    """When the run fails if no model is back, in milliseconds since the epoch."""


class RunResumed(_Event, frozen=True):
    """A model answers again, and a parked run goes on from its last stored entry."""

    run_id: str


class RunEnded(_Event, frozen=True):
    """A run's `outcome` is durable."""

    run_id: str
    outcome: Outcome
    origin: Origin


class WaitChanged(_Event, frozen=True):
    """A wait was opened, settled or cancelled. Its `status` says which."""

    wait: Wait


class EntryStored(_Event, frozen=True):
    """An `entry` was appended to the session's transcript."""

    entry: Entry


class RowChanged(_Event, frozen=True):
    """The session's row was made, changed or removed, and that is durable."""

    reason: str
    """`create`, `patch`, `reset`, `daily`, `idle`, `compact`, `restore`, `rewind`, `delete` or
    `edit`. A `rewind` is an edit or a regenerate, and `edit` is a hand edit of the store."""


class CompactionStarted(_Event, frozen=True):
    """A summary is being written. Its `reason` is such as `threshold`, `overflow` or `manual`."""

    run_id: str
    """The run that waits for it, or after which it began."""
    reason: str


class CompactionEnded(_Event, frozen=True):
    """A summary was stored; or else `error` says why not, and the context is as it was."""

    run_id: str
    reason: str
    error: str | None
    will_retry: bool
    """Whether that run now asks the model again."""


class Notice(_Event, frozen=True):
    """A line for the people in a chat. It is not part of the conversation."""

    text: str


Event = (
    RunStarted
    | TextStreamed
    | ToolStarted
    | ToolProgressed
    | ToolFinished
    | FellBack
    | RunParked
    | RunResumed
    | RunEnded
    | WaitChanged
    | EntryStored
    | RowChanged
    | CompactionStarted
    | CompactionEnded
    | Notice
)
KINDS: tuple[type[Event], ...] = get_args(Event)
OF_A_RUN = (
    RunStarted,
    TextStreamed,
    ToolStarted,
    ToolProgressed,
    ToolFinished,
    RunParked,
    RunResumed,
    RunEnded,
)
Listener = Callable[[Event], None]


def topic_of(kind: type[Event]) -> str:
    """The topic of every session's events of one kind."""
    return kind.__name__


class Events:
    """The listeners of one runtime. Other runtimes' events come only through `subscriptions`."""

    def __init__(self, subscriptions: Subscriptions) -> None:
        self.subscriptions = subscriptions
        self._listeners: dict[type, tuple[Listener, ...]] = dict.fromkeys(KINDS, ())
        """By the kind of event that they listen for."""
        self.on_own_event: Listener = lambda event: None
        self._ended_elsewhere: OrderedDict[tuple[str, str], float] = OrderedDict()

    @contextmanager
    def listen(self, listener: Listener, *kinds: type[Event]) -> Iterator[None]:
        """Call `listener` with every runtime's events of these kinds, or of all, in a block."""
        with self.listen_here(listener, *kinds), self.subscribed(*map(topic_of, kinds or KINDS)):
            yield

    @contextmanager
    def subscribed(self, *topics: str) -> Iterator[None]:
        """Have the other runtimes send their events of these topics, within a `with` block."""
        self.subscriptions.add(*topics)
        try:
            yield
        finally:
            self.subscriptions.remove(*topics)

    @contextmanager
    def listen_here(self, listener: Listener, *kinds: type[Event]) -> Iterator[None]:
        """As `listen`, but of other runtimes' events it gets only those that come anyway."""
        for kind in kinds or self._listeners:
            self._listeners[kind] += (listener,)
        try:
            yield
        finally:
            for kind in kinds or self._listeners:
                listeners = self._listeners[kind]
                at = listeners.index(listener)
                self._listeners[kind] = listeners[:at] + listeners[at + 1 :]

    def publish(self, event: Event) -> None:
        self._tell(event)
        self.on_own_event(event)

    def repeat(self, event: Event) -> None:
        """Pass on another runtime's event. Of a run whose end was told, no more is told."""
        if isinstance(event, OF_A_RUN):
            ended, now = self._ended_elsewhere, trio.current_time()
            while ended and next(iter(ended.values())) < now - _ECHO_SECONDS:
                ended.popitem(last=False)
            if (event.session_key, event.run_id) in ended:
                return
            if isinstance(event, RunEnded):
                ended[event.session_key, event.run_id] = now
        self._tell(event)

    def _tell(self, event: Event) -> None:
        for listener in self._listeners[type(event)]:
            try:
                listener(event)
            except Exception:
                logger.exception("A listener failed on %s", type(event).__name__)
