"""The lease of this node, and news from the others. A notification only spares us the next poll."""

import json
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
import trio

from turnkeeper.clock import Clock
from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage import inbox
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.steps import CHANNEL, IS_ALIVE
from turnkeeper.storage.sql import Sql

logger = logging.getLogger(__name__)

LEASE_SECONDS = 8
POLL_SECONDS = 1
BROADCAST_PAUSE_SECONDS = 0.025
_STALE_SECONDS = 3.5

_RENEW = f"""INSERT INTO nodes VALUES (?, now() + interval '{LEASE_SECONDS} seconds')
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at
RETURNING (SELECT count(*) FROM nodes AS peer WHERE peer.id <> ? AND peer.expires_at > now())"""
_AT_WORK = f"""SELECT session_key, owner, {IS_ALIVE}, runs_version FROM sessions
WHERE session_key IN (SELECT session_key FROM runs WHERE expires_at IS NULL)"""
_UNREAD = """SELECT node, number, message FROM broadcasts
WHERE node <> ? AND number > coalesce((?::jsonb ->> node)::bigint, 0) ORDER BY sent_at"""

OnSession = Callable[[str, bool, int | None], None]
"""Is told a key, whether it has work and no owner, and the version of its runs if that is known."""


class Peers:
    def __init__(self, node_id: str, database: Database) -> None:
        self._id, self._database = node_id, database
        self.count = 0
        self._renewed_at = -math.inf
        self._read_up_to: dict[str, int] = {}
        self._sent = 0
        self._unsent: Callable[[], bytes] | None = None
        self._has_unsent, self._has_unread = trio.Event(), trio.Event()

    @property
    def lease_is_fresh(self) -> bool:
        return trio.current_time() - self._renewed_at < _STALE_SECONDS

    async def join(self) -> None:
        statement = "SELECT node, max(number) FROM broadcasts GROUP BY node"
        self._read_up_to = dict(
            await self._database.run(lambda sql: sql.execute(statement).fetchall())
        )
        await self._renew()
        await self._database.run(partial(self._notify, "joined"))

    async def keep_lease(self, clock: Clock) -> None:
        """By the database's clock, so that no two nodes need agree on the time."""

        def tidy(sql: Sql) -> None:
            sql.execute("DELETE FROM broadcasts WHERE sent_at < now() - interval '10 seconds'")
            sql.execute("DELETE FROM nodes WHERE expires_at < now() - interval '1 hour'")
            inbox.forget_expired(sql, clock.now_ms())

        was_there = True
        while True:
            await trio.sleep(POLL_SECONDS)
            try:
                await self._renew()
                await self._database.run(tidy, urgent=True)
            except TurnkeeperError as error:
                if was_there:
                    logger.error("%s Messages are refused until it is back.", error)
                was_there = False
            else:
                if not was_there:
                    logger.info("The database is back.")
                was_there = True

    async def depart(self) -> None:
        """Hand over every session at once. If this fails, the lease runs out."""

        def resign(sql: Sql) -> None:
            # In the order in which batches lock them.
            mine = (
                'SELECT session_key FROM sessions WHERE owner = ? ORDER BY session_key COLLATE "C"'
            )
            release = f"UPDATE sessions SET owner = NULL WHERE session_key IN ({mine} FOR UPDATE)"
            sql.execute(release, (self._id,))
            sql.execute("DELETE FROM nodes WHERE id = ?", (self._id,))
            self._notify("left", sql)

        with suppress(TurnkeeperError):
            await self._send_unsent()
            await self._database.transact(resign, urgent=True)

    def broadcast(self, message: Callable[[], bytes]) -> None:
        self._unsent = message
        self._has_unsent.set()

    async def serve(
        self,
        on_session: OnSession,
        owns: Callable[[str], bool],
        on_broadcast: Callable[[bytes], Awaitable[None]],
    ) -> None:
        look_now = trio.lowlevel.ParkingLot()

        def on_notification(text: str) -> None:
            node, kind, key = [*text.split(" ", 2), "", ""][:3]
            if node == self._id:
                return
            if kind == "broadcast":
                self._has_unread.set()
            elif key:
                on_session(key, kind == "unowned", None)
            else:
                self.count = max(self.count + (1 if kind == "joined" else -1), 0)
                look_now.unpark()

        async def poll() -> None:
            at_work = await self._database.run(
                lambda sql: sql.execute(_AT_WORK).fetchall(), urgent=True
            )
            for key, owner, is_alive, runs_version in at_work:
                # A session may have been taken from us, or be ours by a commit that we gave up on.
                on_session(key, not is_alive or (owner == self._id) != owns(key), runs_version)
            self._has_unread.set()
            with trio.move_on_after(POLL_SECONDS):
                await look_now.park()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(_for_ever, partial(self._listen, on_notification))
            nursery.start_soon(_for_ever, poll)
            nursery.start_soon(_for_ever, partial(self._read_broadcasts, on_broadcast))
            nursery.start_soon(_for_ever, self._send_broadcasts)

    async def _renew(self) -> None:
        def renew(sql: Sql) -> Any:
            return sql.execute(_RENEW, (self._id, self._id)).fetchone()[0]

        asked_at = trio.current_time()
        self.count = await self._database.run(renew, urgent=True)
        self._renewed_at = asked_at

    def _notify(self, kind: str, sql: Sql) -> None:
        sql.execute("SELECT pg_notify(?, ?)", (CHANNEL, f"{self._id} {kind}"))

    async def _listen(self, on_notification: Callable[[str], None]) -> None:
        connection = await trio.to_thread.run_sync(self._database.connect)
        wire = connection.raw.pgconn
        try:
            wire.send_query(f"LISTEN {CHANNEL}".encode())
            while True:
                await trio.lowlevel.wait_readable(wire.socket)
                wire.consume_input()
                while not wire.is_busy() and wire.get_result():
                    pass
                while notification := wire.notifies():
                    on_notification(notification.extra.decode())
        except psycopg.Error:
            await trio.sleep(POLL_SECONDS)
        finally:
            connection.raw.close()

    async def _read_broadcasts(self, on_broadcast: Callable[[bytes], Awaitable[None]]) -> None:
        await self._has_unread.wait()
        self._has_unread = trio.Event()
        arguments = (self._id, json.dumps(self._read_up_to))
        unread = await self._database.run(lambda sql: sql.execute(_UNREAD, arguments).fetchall())
        for node, number, message in unread:
            await on_broadcast(message)
            self._read_up_to[node] = number

    async def _send_broadcasts(self) -> None:
        await self._has_unsent.wait()
        await self._send_unsent()
        await trio.sleep(BROADCAST_PAUSE_SECONDS)

    async def _send_unsent(self) -> None:
        """A notification carries under 8,000 bytes, so the message itself goes through a table."""
        make, self._unsent, self._has_unsent = self._unsent, None, trio.Event()
        if make:
            self._sent += 1
            arguments = (self._id, self._sent, make(), CHANNEL, f"{self._id} broadcast")
            statement = """WITH sent AS
            (INSERT INTO broadcasts (node, number, message) VALUES (?, ?, ?))
            SELECT pg_notify(?, ?), set_config('synchronous_commit', 'off', true)"""
            await self._database.run(lambda sql: sql.execute(statement, arguments), urgent=True)


async def _for_ever(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except TurnkeeperError:  # The lease's task says so in the log.
            await trio.sleep(POLL_SECONDS)
