"""News from the other nodes, and for them.

- Nothing depends on a notification arriving. A poll each second finds every session that has work
  and no living owner, or whose runs have changed. A notification only makes that sooner.
- A broadcast carries previews of events. It may be lost, and nothing durable relies on one.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Protocol

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.direct import CHANNEL, DirectConnection
from turnkeeper.storage.postgres.lease import IS_ALIVE, Lease
from turnkeeper.storage.sql.connection import Sql

logger = logging.getLogger(__name__)

POLL_SECONDS = 1
BROADCAST_PAUSE_SECONDS = 0.025
BROADCAST_BYTES_A_SECOND = 2_000_000
"""Past this a node's previews come less often, so that they cannot swamp the database."""

News = Literal["unowned", "for owner", "for watchers"]

_AT_WORK = f"""SELECT session_key, {IS_ALIVE}, runs_version FROM sessions
WHERE session_key IN (SELECT session_key FROM runs WHERE expires_at IS NULL)
AND (owner = ? OR NOT {IS_ALIVE})"""
_OURS = "SELECT session_key, runs_version FROM sessions WHERE owner = ?"
_UNREAD = """SELECT node, number, message FROM nodes, LATERAL (
    SELECT * FROM broadcasts WHERE node = id AND number > coalesce((?::jsonb ->> id)::bigint, 0)
    ORDER BY number
) AS unread WHERE id <> ? AND expires_at > now() - interval '10 seconds' ORDER BY sent_at"""
_SEND = f"""WITH sent AS (INSERT INTO broadcasts (node, number, message) VALUES (?, ?, ?))
SELECT pg_notify({CHANNEL}, ?), set_config('synchronous_commit', 'off', true)"""


class PeerListener(Protocol):
    def notified(self, key: str, news: str) -> None: ...

    def polled(self, unowned: list[str], own: dict[str, int]) -> None: ...


class Peers:
    def __init__(self, database: Database, lease: Lease) -> None:
        self._id, self._database, self._lease = database.node_id, database, lease
        self._direct = DirectConnection(database)
        self._read_up_to: dict[str, int] = {}
        self._sent = 0
        self._unsent: Callable[[], bytes] | None = None
        self._has_unsent, self._has_unread = trio.Event(), trio.Event()
        self._look_now = trio.Event()
        self._idle_polls_due = 0

    async def join(self) -> None:
        statement = "SELECT node, max(number) FROM broadcasts GROUP BY node"
        self._read_up_to = dict(
            await self._database.run(lambda sql: sql.execute(statement).fetchall())
        )
        await self._lease.renew()
        await self._database.run(partial(self._notify, "joined"))

    async def depart(self) -> None:
        """Hand over every session at once. If this fails, the lease runs out."""

        def resign(sql: Sql) -> None:
            self._lease.resign(sql)
            self._notify("left", sql)

        if self._lease.trouble:
            return
        with suppress(TurnkeeperError):
            await self._send_unsent()
            await self._database.run(resign, urgent=True)

    async def at_work(self) -> tuple[list[str], dict[str, int]]:
        """The sessions that have work and no owner; and ours, with the version of their runs."""
        found = await self._database.run(
            lambda sql: sql.execute(_AT_WORK, (self._id,)).fetchall(), urgent=True
        )
        unowned = [key for key, is_owned, _ in found if not is_owned]
        return unowned, {key: runs_version for key, is_owned, runs_version in found if is_owned}

    def poll_now(self) -> None:
        """Look for sessions to take over, without waiting for the next poll."""
        self._look_now.set()

    def poll_idle_sessions_once(self) -> None:
        """Have the next poll tell of all our sessions, also of those that have no work."""
        self._idle_polls_due += 1

    def broadcast(self, message: Callable[[], bytes]) -> None:
        self._unsent = message
        self._has_unsent.set()

    async def serve(
        self, listener: PeerListener, on_broadcast: Callable[[bytes], Awaitable[None]]
    ) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_for_ever, partial(self._listen, listener))
            nursery.start_soon(_for_ever, partial(self._poll, listener))
            nursery.start_soon(_for_ever, partial(self._read_broadcasts, on_broadcast))
            nursery.start_soon(_for_ever, self._send_broadcasts)

    def _notify(self, news: str, sql: Sql) -> None:
        sql.execute(f"SELECT pg_notify({CHANNEL}, ?)", (notification(self._id, news),))

    async def _poll(self, listener: PeerListener) -> None:
        self._look_now = trio.Event()
        unowned, own = await self.at_work()
        if due := self._idle_polls_due:
            own |= await self._database.run(lambda sql: sql.execute(_OURS, (self._id,)).fetchall())
            self._idle_polls_due -= due
        listener.polled(unowned, own)
        if self._lease.peers:
            self._has_unread.set()
        with trio.move_on_after(POLL_SECONDS):
            await self._look_now.wait()

    async def _listen(self, listener: PeerListener) -> None:
        await self._direct.listen(partial(self._hear, listener=listener))
        await trio.sleep(POLL_SECONDS)

    def _hear(self, text: str, listener: PeerListener) -> None:
        node, news, key = [*text.split("\t", 2), "", ""][:3]
        if node == self._id:
            return
        if key:
            listener.notified(key, news)
        elif news == "broadcast":
            self._has_unread.set()
        elif news == "joined":
            self._lease.peers += 1
        elif news == "left":
            self._lease.peers = max(self._lease.peers - 1, 0)
            self._look_now.set()

    async def _read_broadcasts(self, on_broadcast: Callable[[bytes], Awaitable[None]]) -> None:
        await self._has_unread.wait()
        self._has_unread = trio.Event()
        arguments = (json.dumps(self._read_up_to), self._id)
        unread = await self._database.run(lambda sql: sql.execute(_UNREAD, arguments).fetchall())
        for node, number, message in unread:
            await on_broadcast(message)
            self._read_up_to[node] = number
        await trio.sleep(BROADCAST_PAUSE_SECONDS if unread else 0)

    async def _send_broadcasts(self) -> None:
        await self._has_unsent.wait()
        earned_seconds = await self._send_unsent() / BROADCAST_BYTES_A_SECOND
        await trio.sleep(min(max(earned_seconds, BROADCAST_PAUSE_SECONDS), POLL_SECONDS))

    async def _send_unsent(self) -> int:
        """A notification carries under 8,000 bytes, so the message itself goes through a table."""
        make, self._unsent, self._has_unsent = self._unsent, None, trio.Event()
        if make is None:
            return 0
        self._sent += 1
        message = make()
        arguments = (self._id, self._sent, message, notification(self._id, "broadcast"))
        await self._database.run(lambda sql: sql.execute(_SEND, arguments), urgent=True)
        return len(message)


def notification(node: str, news: str, key: str = "") -> str:
    return f"{node}\t{news}\t{key}"


async def _for_ever(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except TurnkeeperError:  # The lease says so in the log.
            await trio.sleep(POLL_SECONDS)
        except Exception:  # An error that left this task would stop the runtime.
            logger.exception("Could not exchange news with the other nodes")
            await trio.sleep(POLL_SECONDS)
