"""This node's lease: its line in `nodes`, which tells the others that it is alive.

- A lease runs by the database's clock, so a node's own clock does not matter.
- A lease only decides when a session may be taken over. What keeps a late write out is the fence
  in `writes`, so a node that overruns its lease does no harm.
- After an outage a node takes over nothing for a few seconds, so that the others can renew too.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.migrations import VERSION
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

LEASE_SECONDS = 8
RENEW_SECONDS = 1
_STALE_SECONDS = 3.5
_SILENT_SECONDS = 5
_REFUSAL_SECONDS = 1.5  # A server that is there, but full, says so sooner.
_GRACE_SECONDS = 4

IS_ALIVE = "EXISTS (SELECT FROM nodes WHERE id = sessions.owner AND expires_at > now())"
_RENEW = f"""INSERT INTO nodes VALUES (?, now() + interval '{LEASE_SECONDS} seconds', {VERSION})
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at
RETURNING (SELECT count(*) FROM nodes AS peer WHERE peer.id <> ? AND peer.expires_at > now()),
pg_postmaster_start_time()::text"""


class Lease:
    def __init__(self, database: Database, on_lapse: Callable[[], None]) -> None:
        """`on_lapse` is called at the first renewal after an outage or a server restart."""
        self._database, self._on_lapse = database, on_lapse
        self.peers = 0
        self.trouble: str | None = None
        """Why the last renewal failed."""
        self._server = ""
        self._renewed_at = self._back_at = -math.inf

    @property
    def is_fresh(self) -> bool:
        return not self.trouble and trio.current_time() - self._renewed_at < _STALE_SECONDS

    @property
    def may_inherit(self) -> bool:
        """Whether this node may take over the sessions of a node whose lease has expired."""
        return self.is_fresh and trio.current_time() > self._back_at + _GRACE_SECONDS

    async def renew(self) -> None:
        def renew(sql: Sql) -> Any:
            return sql.execute(_RENEW, (self._database.node_id,) * 2).fetchone()

        async def end_silence() -> None:
            await trio.sleep(_SILENT_SECONDS)
            while True:
                self._database.cut_silent_connections(_SILENT_SECONDS)
                await trio.sleep(0.25)

        asked_at = trio.current_time()
        async with open_services() as nursery:
            nursery.start_soon(end_silence)
            self.peers, server = await self._database.run(renew, urgent=True)
        if self._server and not (self.is_fresh and server == self._server):
            self._back_at = trio.current_time()
            self._on_lapse()
        self._server, self._renewed_at, self.trouble = server, asked_at, None

    async def keep(self) -> None:
        while True:
            await trio.sleep(RENEW_SECONDS)
            was_in_trouble, asked_at = self.trouble is not None, trio.current_time()
            try:
                await self.renew()
            except TurnkeeperError as error:
                self.trouble = str(error)
                if trio.current_time() - asked_at > _REFUSAL_SECONDS:  # It timed out.
                    self._database.cut_silent_connections(_REFUSAL_SECONDS)
                if not was_in_trouble:
                    logger.error("Messages are refused until the database is back. %s", error)
            else:
                if was_in_trouble:
                    logger.info("The database is back.")

    def resign(self, sql: Sql) -> None:
        """End the lease now, so that other nodes may take this node's sessions."""
        sql.execute("UPDATE nodes SET expires_at = now() WHERE id = ?", (self._database.node_id,))
