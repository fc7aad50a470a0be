"""The connected clients, and which of them hears of what. Every event goes out through here."""

from collections.abc import Collection, Iterable

import trio

from turnkeeper.access import token_filter
from turnkeeper.access.auth import Grant
from turnkeeper.errors import InvalidRequestError
from turnkeeper.gateway.wire import Wire
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import READ, SESSION_SCOPED_EVENTS, TOOL_EVENTS

MAX_SESSIONS_PER_CLIENT = 100_000
_REPLAY_BYTES = 1024 * 1024

RunKey = tuple[str, str]
"""A session's key and a run's id."""


class Hold:
    """The events of a run whose acknowledgement a client has yet to get."""

    def __init__(self) -> None:
        self.holders = 0
        self.events: list[tuple[bytes, bool]] = []
        self.has_ended = False


class Feed:
    """A task that reads storage for one client."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._news = trio.Event()

    def wake(self) -> None:
        self._news.set()

    async def wait(self) -> None:
        await self._news.wait()
        self._news = trio.Event()


class Client:
    """One connection that has been admitted."""

    def __init__(self, wire: Wire, grant: Grant, caps: Collection[str]) -> None:
        self.wire, self.grant = wire, grant
        self.is_scoped = SESSION_SCOPED_EVENTS in caps or grant.token is not None
        self.wants_tools = TOOL_EVENTS in caps
        self.is_openclaws_tui = False
        self.holds: dict[RunKey, Hold] = {}
        self.feeds: dict[object, Feed] = {}
        """By session key, where it follows a session's messages from storage."""
        self._seq = 0

    def tell(self, frame: bytes, numbered: bool = True) -> None:
        """Every frame for this client goes out through here."""
        shown = token_filter.shown(frame) if self.grant.token else frame
        if shown and numbered:
            self._seq += 1
            self.wire.send(frames.numbered(shown, self._seq))
        elif shown:
            self.wire.send(shown)

    async def tell_in_time(self, event: bytes) -> None:
        """For a replay, which must not outrun the client."""
        await trio.lowlevel.checkpoint()
        while self.wire.backlog_bytes > _REPLAY_BYTES:  # noqa: ASYNC110
            await trio.sleep(0.01)
        self.tell(event, numbered=False)

    def stop_feed(self, name: object) -> None:
        if feed := self.feeds.pop(name, None):
            feed.scope.cancel()

    def tell_of_run(self, run: RunKey, event: bytes, numbered: bool, is_last: bool) -> None:
        if self.holds and (hold := self.holds.get(run)):
            hold.events.append((event, numbered))
            hold.has_ended |= is_last
        else:
            self.tell(event, numbered)

    def hold(self, run: RunKey) -> Hold:
        hold = self.holds.setdefault(run, Hold())
        hold.holders += 1
        return hold

    def release(self, run: RunKey) -> None:
        hold = self.holds[run]
        hold.holders -= 1
        if not hold.holders:
            for event, numbered in self.holds.pop(run).events:
                self.tell(event, numbered)


class Interests:
    """Which clients are interested in which sessions, found from either side."""

    def __init__(self) -> None:
        self._clients: dict[str, set[Client]] = {}
        self._keys: dict[Client, dict[str, None]] = {}

    def clients(self, key: str) -> Collection[Client]:
        return self._clients.get(key, ())

    def keys(self, client: Client) -> Collection[str]:
        """The one that was added longest ago comes first."""
        return self._keys.get(client, ())

    def add(self, client: Client, key: str) -> None:
        self._clients.setdefault(key, set()).add(client)
        keys = self._keys.setdefault(client, {})
        keys[key] = keys.pop(key, None)

    def remove(self, client: Client, key: str) -> None:
        if key in self.keys(client):
            del self._keys[client][key]
            self._clients[key].remove(client)
            if not self._clients[key]:
                del self._clients[key]

    def forget(self, client: Client) -> None:
        for key in list(self.keys(client)):
            self.remove(client, key)
        self._keys.pop(client, None)


class Audience:
    def __init__(self) -> None:
        self.clients: set[Client] = set()
        self.listers: set[Client] = set()
        """They have subscribed to the changes of every session."""
        self._unscoped: set[Client] = set()
        self._senders, self._subscribers = Interests(), Interests()

    def add(self, client: Client) -> None:
        self.clients.add(client)
        if client.grant.allows(READ) and not client.is_scoped:
            self._unscoped.add(client)

    def remove(self, client: Client) -> None:
        for group in (self.clients, self.listers, self._unscoped):
            group.discard(client)
        for name in list(client.feeds):
            client.stop_feed(name)
        self._senders.forget(client)
        self._subscribers.forget(client)

    def note_sender(self, client: Client, key: str) -> None:
        if client.is_scoped:
            self._senders.add(client, key)
            if len(keys := self._senders.keys(client)) > MAX_SESSIONS_PER_CLIENT:
                self._senders.remove(client, next(iter(keys)))

    def subscribe(self, client: Client, key: str) -> None:
        if len(self._subscribers.keys(client)) >= MAX_SESSIONS_PER_CLIENT:
            raise InvalidRequestError(
                f"A connection subscribes to at most {MAX_SESSIONS_PER_CLIENT:,} sessions."
            )
        self._subscribers.add(client, key)

    def unsubscribe(self, client: Client, key: str) -> None:
        self._subscribers.remove(client, key)

    def of_gateway(self) -> Collection[Client]:
        """Who gets the events that belong to no session."""
        return self._unscoped

    def of_runs(self, key: str) -> Collection[Client]:
        """Who gets a session's `chat` and `agent` events."""
        senders, subscribers = self._senders.clients(key), self._subscribers.clients(key)
        if senders or subscribers:
            return self._unscoped.union(senders, subscribers)
        return self._unscoped

    def of_row(self, key: str) -> Collection[Client]:
        """Who has subscribed to a session, or to all of them."""
        subscribers = self._subscribers.clients(key)
        return self.listers.union(subscribers) if subscribers else self.listers


def broadcast(clients: Iterable[Client], name: str, payload: object) -> None:
    event = frames.event(name, payload)
    for client in clients:
        client.tell(event)
