"""Which node listens to which topic, in a table that the nodes with events look at.

- Subscribing does not wait for the database. A subscription is stored a moment later, with the time
  at which it was made, and the other nodes send what they have had since that time.
- That time is by the database's clock, and errs early. So a listener may get an event from a few
  milliseconds before it began, and misses none from after.
- A subscription outlasts its last listener by `LINGER_SECONDS`, so a topic that is often wanted
  costs one write.
- A topic is stored as a hash. So the table holds no session's key, and a collision only sends a
  node events that none of its listeners takes.
"""

import math
import threading
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import trio

from turnkeeper.storage.ownership import Subscription
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.sql.connection import Sql

LINGER_SECONDS = 10
PAUSE_SECONDS = 0.05
"""Between two writes."""

_NOW = "(date_part('epoch', now()) * 1000000)::bigint"
_STORE = """INSERT INTO peer_subscriptions (topic, node, since)
SELECT topic, ?, since FROM unnest(?::bigint[], ?::bigint[]) AS new (topic, since) WHERE true
ON CONFLICT (topic, node) DO UPDATE SET since = excluded.since"""
_REMOVE = "DELETE FROM peer_subscriptions WHERE node = ? AND topic = ANY(?::bigint[])"
_FIND = f"""SELECT NULL, NULL, {_NOW} UNION ALL
SELECT topic, node, since FROM peer_subscriptions WHERE topic = ANY(?::bigint[]) AND node <> ?"""


class _Wish:
    """This node's subscription to one topic. Its times are by trio's clock."""

    __slots__ = ("listeners", "since")

    def __init__(self, since: float) -> None:
        self.since, self.listeners = since, 0


class StoredSubscriptions:
    """See `Subscriptions`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._clock, self._token = trio.lowlevel.current_clock(), trio.lowlevel.current_trio_token()
        self._thread = threading.get_ident()
        self._wishes: dict[int, _Wish] = {}
        self._unused: dict[int, float] = {}
        """The topics that have no listener, and when each ends. The soonest comes first."""
        self._unstored: set[int] = set()
        self._sleep = trio.CancelScope()

    def add(self, *topics: str) -> None:
        self._in_loop(self._add, topics, self._clock.current_time())

    def remove(self, *topics: str) -> None:
        self._in_loop(self._remove, topics)

    def renew(self, topic: str, since: float) -> None:
        """Subscribe as of `since` by trio's clock, until `LINGER_SECONDS` from now."""
        self._wish(number := hash_of(topic), since)
        self._linger(number)

    def store_again(self) -> None:
        """The table may have lost them, in a crash of the server or with this node's lease."""
        self._unstored.update(self._wishes)
        self._sleep.cancel()

    async def store(self) -> None:
        """Bring the table up to date. After an error, the next call does that."""
        now = trio.current_time()
        ended: list[int] = []
        for topic, ends_at in self._unused.items():
            if ends_at > now:
                break
            ended.append(topic)
        new = {topic: self._wishes[topic].since for topic in self._unstored}
        if not (new or ended):
            return
        self._unstored = set()
        try:
            await self._database.run(partial(self._write, new, ended), urgent=True)
        except BaseException:
            self._unstored.update(new, ended)
            raise
        for topic in ended:
            if self._unused.get(topic, math.inf) <= now:
                del self._unused[topic], self._wishes[topic]
                self._unstored.discard(topic)
            else:  # It was wanted again while it was being removed.
                self._unstored.add(topic)

    async def store_and_wait(self) -> None:
        """`store`, and then wait until there is more to store."""
        await self.store()
        await trio.sleep(PAUSE_SECONDS)
        if not self._unstored:
            soonest = next(iter(self._unused.values()), math.inf)
            with trio.move_on_at(soonest + 1) as self._sleep:  # A second's endings share a write.
                await trio.sleep_forever()

    async def of_others(self, topics: Collection[str]) -> tuple[int, list[Subscription]]:
        names: dict[int, list[str]] = {}
        for name in topics:
            names.setdefault(hash_of(name), []).append(name)
        arguments = ([*names], self._database.node_id)
        found = await self._database.run(
            lambda sql: sql.execute(_FIND, arguments).fetchall(), urgent=True
        )
        now = next(time for topic, _, time in found if topic is None)
        return now, [
            Subscription(name, node, since)
            for topic, node, since in found
            for name in names.get(topic, ())
        ]

    def resign(self, sql: Sql) -> None:
        sql.execute("DELETE FROM peer_subscriptions WHERE node = ?", (self._database.node_id,))

    def _in_loop(self, change: Callable[..., None], *arguments: object) -> None:
        if threading.get_ident() == self._thread:
            change(*arguments)
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(change, *arguments)

    def _add(self, topics: Collection[str], since: float) -> None:
        for topic in map(hash_of, topics):
            self._wish(topic, since).listeners += 1
            self._unused.pop(topic, None)

    def _remove(self, topics: Collection[str]) -> None:
        for topic in map(hash_of, topics):
            self._wishes[topic].listeners -= 1
            self._linger(topic)

    def _wish(self, topic: int, since: float) -> _Wish:
        wish = self._wishes.get(topic) or self._wishes.setdefault(topic, _Wish(math.inf))
        if since < wish.since:
            wish.since = since
            self._unstored.add(topic)
            self._sleep.cancel()
        return wish

    def _linger(self, topic: int) -> None:
        if not self._wishes[topic].listeners:
            if not self._unused:
                self._sleep.cancel()
            self._unused.pop(topic, None)
            self._unused[topic] = self._clock.current_time() + LINGER_SECONDS

    def _write(self, new: dict[int, float], ended: list[int], sql: Sql) -> None:
        node = self._database.node_id
        if new:
            (now_us,) = sql.execute(f"SELECT {_NOW}").fetchone()
            now = self._clock.current_time()  # Read after the database's, so the times err early.
            times = [now_us - math.ceil((now - since) * 1e6) for since in new.values()]
            sql.execute(_STORE, (node, [*new], times))
        if ended:
            sql.execute(_REMOVE, (node, ended))


def hash_of(topic: str) -> int:
    return zlib.crc32(topic.encode(errors="surrogatepass"))
