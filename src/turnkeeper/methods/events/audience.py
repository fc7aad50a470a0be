"""The callers that get events, and which of them gets which.

In a cluster, the gateway is subscribed to the other gateways' events for as long as a caller is
here to get them, and to no others.
"""

from collections.abc import Collection, Iterable

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.caller import Caller
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.frames import READ
from turnkeeper.runtime.services import topics
from turnkeeper.runtime.services.events import (
    KINDS,
    EntryStored,
    RowChanged,
    TextStreamed,
    topic_of,
)
from turnkeeper.storage.ownership import Subscriptions

MAX_SESSIONS_PER_CALLER = 100_000
MAX_SESSIONS_PER_END_USER = 2000

_FOR_UNSCOPED = (topics.CRON, *(topic_of(k) for k in KINDS if k not in (EntryStored, RowChanged)))
_FOR_ROW_SUBSCRIBERS = tuple(topic_of(kind) for kind in KINDS if kind is not TextStreamed)


class Interests:
    """Which callers are interested in which sessions, found from either side."""

    def __init__(self, subscriptions: Subscriptions) -> None:
        self._subscriptions = subscriptions
        self._callers: dict[str, set[Caller]] = {}
        self._keys: dict[Caller, dict[str, None]] = {}

    def callers(self, key: str) -> Collection[Caller]:
        return self._callers.get(key, ())

    def keys(self, caller: Caller) -> Collection[str]:
        """The caller's sessions. The one that was added longest ago comes first."""
        return self._keys.get(caller, ())

    def add(self, caller: Caller, key: str) -> None:
        if key not in self._callers:
            self._subscriptions.add(key)
        self._callers.setdefault(key, set()).add(caller)
        keys = self._keys.setdefault(caller, {})
        keys[key] = keys.pop(key, None)

    def remove(self, caller: Caller, key: str) -> None:
        if key in self.keys(caller):
            del self._keys[caller][key]
            self._callers[key].remove(caller)
            if not self._callers[key]:
                del self._callers[key]
                self._subscriptions.remove(key)

    def forget(self, caller: Caller) -> None:
        for key in list(self.keys(caller)):
            self.remove(caller, key)
        self._keys.pop(caller, None)


class Audience:
    """A caller gets events between `add` and `remove`. At other times it can subscribe to none."""

    def __init__(self, subscriptions: Subscriptions) -> None:
        self._subscriptions = subscriptions
        self.callers: set[Caller] = set()
        self.unscoped: set[Caller] = set()
        """The callers that get every run's events, and the events that belong to no session."""
        self._row_subscribers: set[Caller] = set()
        self._senders, self._subscribers = Interests(subscriptions), Interests(subscriptions)

    def add(self, caller: Caller) -> None:
        self.callers.add(caller)
        if caller.grant.allows(READ) and not caller.is_scoped:
            self._join(self.unscoped, caller, _FOR_UNSCOPED)

    def remove(self, caller: Caller) -> None:
        self.callers.discard(caller)
        self._leave(self.unscoped, caller, _FOR_UNSCOPED)
        self.unsubscribe(caller)
        for name in list(caller.feeds):
            caller.stop_feed(name)
        self._senders.forget(caller)
        self._subscribers.forget(caller)

    def note_sender(self, caller: Caller, key: str) -> None:
        """Have a scoped caller get the events of the session's runs from now on."""
        if caller.is_scoped and caller in self.callers:
            self._senders.add(caller, key)
            if len(keys := self._senders.keys(caller)) > MAX_SESSIONS_PER_CALLER:
                self._senders.remove(caller, next(iter(keys)))

    def subscribe(self, caller: Caller, key: str | None = None) -> None:
        """Have the caller get all events of one session, or the row events of every session."""
        if caller not in self.callers:
            return
        limit = MAX_SESSIONS_PER_END_USER if caller.grant.token else MAX_SESSIONS_PER_CALLER
        if key is None:
            self._join(self._row_subscribers, caller, _FOR_ROW_SUBSCRIBERS)
        elif len(self._subscribers.keys(caller)) < limit:
            self._subscribers.add(caller, key)
        else:
            raise InvalidRequestError(f"A connection subscribes to at most {limit:,} sessions.")

    def unsubscribe(self, caller: Caller, key: str | None = None) -> None:
        if key is None:
            self._leave(self._row_subscribers, caller, _FOR_ROW_SUBSCRIBERS)
        else:
            self._subscribers.remove(caller, key)

    def of_runs(self, key: str) -> Collection[Caller]:
        """The callers that get a session's `chat` and `agent` events."""
        senders, subscribers = self._senders.callers(key), self._subscribers.callers(key)
        if senders or subscribers:
            return self.unscoped.union(senders, subscribers)
        return self.unscoped

    def of_row(self, key: str) -> Collection[Caller]:
        """The callers that have subscribed to a session, or to all of them."""
        subscribers = self._subscribers.callers(key)
        return self._row_subscribers.union(subscribers) if subscribers else self._row_subscribers

    def _join(self, group: set[Caller], caller: Caller, wanted: Iterable[str]) -> None:
        if not group:
            self._subscriptions.add(*wanted)
        group.add(caller)

    def _leave(self, group: set[Caller], caller: Caller, wanted: Iterable[str]) -> None:
        if caller in group:
            group.remove(caller)
            if not group:
                self._subscriptions.remove(*wanted)


def broadcast(callers: Iterable[Caller], name: str, payload: object) -> None:
    """Send `callers` an event that belongs to no run."""
    event = Event(name, payload)
    for caller in callers:
        caller.tell(event)
