"""This node's lease: its line in `nodes`, which tells the others that it is alive.

- A lease runs by the database's clock, so a node's own clock does not matter.
- A lease only decides when a session may be taken over. What keeps a late write out is the fence
  in `writes`, so a node that overruns its lease does no harm.
- After an outage a node takes over nothing for a few seconds, so that the others can renew too.
- A lease is cut short when the lock of its node's direct connection is gone, but it still outlasts
  the next renewal. So a killed node loses its sessions soon. One whose direct connection merely
  broke renews as usual and keeps them, and a frozen one still holds its lock.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.schema import lock_of_node
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.migrations import VERSION
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

LEASE_SECONDS = 8
RENEW_SECONDS = 1
SHORT_LEASE_SECONDS = 1.5
"""What is left of a lease, counted from its last renewal, once the node's lock is gone."""
_STALE_SECONDS = 3.5
_SILENT_SECONDS = 5
_REFUSAL_SECONDS = 1.5  # A server that is there, but full, says so sooner.
_GRACE_SECONDS = 4
_CLOCKS_APART_SECONDS = 0.01

IS_ALIVE = "EXISTS (SELECT FROM nodes WHERE id = sessions.owner AND expires_at > now())"
# A restart of the server frees every lock, so only a lease that was renewed since then counts.
_HAS_LOST_ITS_LOCK = f"""CASE WHEN peer.holds_lock AND peer.expires_at > now()
AND peer.expires_at > pg_postmaster_start_time() + interval '{LEASE_SECONDS} seconds'
THEN pg_try_advisory_xact_lock({lock_of_node("peer.id")}) ELSE false END"""
_RENEW = f"""INSERT INTO nodes (id, expires_at, version, holds_lock)
VALUES (?, now() + interval '{LEASE_SECONDS} seconds', {VERSION},
    NOT pg_try_advisory_xact_lock({lock_of_node("?::text")}))
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, holds_lock = excluded.holds_lock,
lapses = nodes.lapses + CASE WHEN nodes.expires_at > clock_timestamp() THEN 0 ELSE 1 END
RETURNING (SELECT count(*) FROM nodes AS peer WHERE peer.id <> ? AND peer.expires_at > now()),
EXISTS (SELECT FROM nodes AS peer WHERE peer.id <> ? AND {_HAS_LOST_ITS_LOCK}),
pg_postmaster_start_time()::text, lapses"""
_CUT_SHORT = f"""UPDATE nodes SET holds_lock = false,
expires_at = expires_at - interval '{LEASE_SECONDS - SHORT_LEASE_SECONDS} seconds'
WHERE id IN (
    SELECT id FROM nodes AS peer WHERE id <> ? AND {_HAS_LOST_ITS_LOCK} FOR UPDATE SKIP LOCKED
) RETURNING date_part('epoch', expires_at - now())"""


class Lease:
    """Renews this node's lease, and watches the others'.

    Args:
        on_lapse: Called at the first renewal after an outage, a server restart or the lease's end.
        on_death: Called when another node's lease, which this one has cut short, is due to end.
    """

    def __init__(
        self, database: Database, on_lapse: Callable[[], None], on_death: Callable[[], None]
    ) -> None:
        self._database, self._on_lapse, self._on_death = database, on_lapse, on_death
        self.peers = 0
        self.trouble: str | None = None
        """Why the last renewal failed."""
        self.is_resigned = False
        self._term: tuple[str, int] | None = None
        """When the server started, and how often the lease has run out."""
        self._renewed_at = self._back_at = -math.inf

    @property
    def is_fresh(self) -> bool:
        return not self.trouble and trio.current_time() - self._renewed_at < _STALE_SECONDS

    @property
    def may_inherit(self) -> bool:
        """Whether this node may take over the sessions of a node whose lease has expired."""
        return self.is_fresh and trio.current_time() > self._back_at + _GRACE_SECONDS

    async def renew(self) -> bool:
        """Renew the lease. Returns whether another node has lost its lock."""

        def renew(sql: Sql) -> Any:
            return sql.execute(_RENEW, (self._database.node_id,) * 4).fetchone()

        async def end_silence() -> None:
            await trio.sleep(_SILENT_SECONDS)
            while True:
                self._database.cut_silent_connections(_SILENT_SECONDS)
                await trio.sleep(0.25)

        asked_at = trio.current_time()
        async with open_services() as nursery:
            nursery.start_soon(end_silence)
            self.peers, is_a_lock_gone, started, lapses = await self._database.run(
                renew, urgent=True
            )
        if self._term and not (self.is_fresh and self._term == (started, lapses)):
            self._back_at = trio.current_time()
            self._on_lapse()
        self._term, self._renewed_at, self.trouble = (started, lapses), asked_at, None
        self._database.silence = None
        return bool(is_a_lock_gone)

    async def keep(self) -> None:
        """Renew the lease for ever, and cut short those of nodes that seem to be dead."""
        async with open_services() as nursery:
            await self._keep(nursery)

    async def _keep(self, nursery: trio.Nursery) -> None:
        while True:
            await trio.sleep(RENEW_SECONDS)
            was_in_trouble, asked_at = self.trouble is not None, trio.current_time()
            try:
                if await self.renew() and self.may_inherit:
                    nursery.start_soon(self._cut_others_short)
            except TurnkeeperError as error:
                self.trouble = str(error)
                timed_out = trio.current_time() - asked_at > _REFUSAL_SECONDS
                self._database.silence = self.trouble if timed_out else None
                # A pooler without its server refuses some statements, and keeps others waiting.
                patience_seconds = _REFUSAL_SECONDS if timed_out else _SILENT_SECONDS
                self._database.cut_silent_connections(patience_seconds)
                if not was_in_trouble:
                    logger.error("Messages are refused until the database is back. %s", error)
            else:
                if was_in_trouble:
                    logger.info("The database is back.")

    async def _cut_others_short(self) -> None:
        def cut_short(sql: Sql) -> list[Any]:
            return sql.execute(_CUT_SHORT, (self._database.node_id,)).fetchall()

        with suppress(TurnkeeperError):  # The next renewal tries again.
            seconds_left = await self._database.run(cut_short, urgent=True)
            now = trio.current_time()
            for (seconds,) in sorted(seconds_left):
                await trio.sleep_until(now + seconds + _CLOCKS_APART_SECONDS)
                self._on_death()

    def resign(self, sql: Sql) -> None:
        """End the lease now, so that other nodes may take this node's sessions."""
        self.is_resigned = True
        sql.execute("UPDATE nodes SET expires_at = now() WHERE id = ?", (self._database.node_id,))
