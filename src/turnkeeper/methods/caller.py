"""One client of the method table, on any transport.

Invariants:

- Every event for a client goes through `Caller.tell`, and so through its grant's view.
- The response that acknowledges a run comes before that run's events. Until it is sent, a `Hold`
  keeps them back.
- A caller's ordered requests for one session run one at a time, in the order that they came.
  Each takes a `Place` as it is read, so a handler may wait wherever it likes.
"""

from collections.abc import Collection

import trio

from turnkeeper.access.grant import Grant
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.frames import SESSION_SCOPED_EVENTS, TOOL_EVENTS

_REPLAY_BYTES = 1024 * 1024

RunKey = tuple[str, str]
"""A session's key and a run's id."""


class Hold:
    """The events of a run whose acknowledgement has not been sent yet."""

    def __init__(self) -> None:
        self.holders = 0
        """How many unanswered requests name the run."""
        self.events: list[Event] = []
        self.has_ended = False
        """True once `events` has the run's last event."""


class Feed:
    """A task that reads storage for one caller's subscription."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._woken = trio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def wait(self) -> None:
        """Return once `wake` has been called since the last wait."""
        await self._woken.wait()
        self._woken = trio.Event()


class Place:
    """A request's place in the line of one caller's requests for one session."""

    __slots__ = ("_key", "_last_places", "_left", "ahead")

    def __init__(self, last_places: dict[str, "Place"], key: str) -> None:
        self._last_places, self._key, self._left = last_places, key, trio.Event()
        before = last_places.get(key)
        self.ahead = before._left if before else None
        """Is set when the request before this one has left. `None` if there is none."""
        last_places[key] = self

    def leave(self) -> None:
        """Let the next request start."""
        self._left.set()
        if self._last_places.get(self._key) is self:
            del self._last_places[self._key]


class Caller:
    """By itself, a caller that gets no events. A transport that has events subclasses it."""

    def __init__(self, grant: Grant, caps: Collection[str] = ()) -> None:
        self.grant = grant
        self.is_scoped = SESSION_SCOPED_EVENTS in caps or grant.token is not None
        """True if it gets events only for the sessions that it sent to or subscribed to."""
        self.wants_tools = TOOL_EVENTS in caps
        self.is_openclaws_tui = False
        self.feeds: dict[object, Feed] = {}
        """By session key for messages, and by the subscription's params for deliveries."""
        self._holds: dict[RunKey, Hold] = {}
        self._last_places: dict[str, Place] = {}

    # For a transport to override

    def deliver(self, event: Event) -> None:
        """Queue an event that has passed the view. This must not wait."""

    def disconnect(self, reason: str, *, may_return: bool) -> None:
        """Stop serving the client. `may_return` tells it that connecting again can help."""

    @property
    def backlog_bytes(self) -> int:
        """How much has been queued for the client and not sent yet."""
        return 0

    # Events

    def tell(self, event: Event) -> None:
        if shown := self.grant.view.event(event):
            self.deliver(shown)

    async def tell_when_ready(self, event: Event) -> None:
        """`tell`, for a replay: wait first until the client has read most of what it was sent."""
        await trio.lowlevel.checkpoint()
        while self.backlog_bytes > _REPLAY_BYTES:  # noqa: ASYNC110
            await trio.sleep(0.01)
        self.tell(event)

    def tell_of_run(self, run: RunKey, event: Event, is_last: bool = False) -> None:
        """`tell`, unless the run's events are being held."""
        if self._holds and (hold := self._holds.get(run)):
            hold.events.append(event)
            hold.has_ended |= is_last
        else:
            self.tell(event)

    def hold(self, run: RunKey) -> Hold:
        """Keep the run's events back until `release`."""
        hold = self._holds.setdefault(run, Hold())
        hold.holders += 1
        return hold

    def release(self, run: RunKey) -> None:
        hold = self._holds[run]
        hold.holders -= 1
        if not hold.holders:
            for event in self._holds.pop(run).events:
                self.tell(event)

    def stop_feed(self, name: object) -> None:
        if feed := self.feeds.pop(name, None):
            feed.scope.cancel()

    # The order of requests

    def take_place(self, session_key: str) -> Place:
        """A place behind this caller's unfinished ordered requests for the session."""
        return Place(self._last_places, session_key)

    async def wait_for_ordered_requests(self) -> None:
        """Return once every request that has taken a place has left it."""
        while self._last_places:
            await next(iter(self._last_places.values()))._left.wait()
