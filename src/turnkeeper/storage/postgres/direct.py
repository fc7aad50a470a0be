"""A node's direct connection: one session of the server that it keeps for as long as it can.

- The session listens for the other nodes' notifications, and holds the node's advisory lock. When
  the process dies, the server frees the lock at once, and `lease` lets the others take over sooner.
- It leads to `storage.directUrl`, or else to `storage.url` unless that is a pooler.
- Nothing depends on it. Without it, nodes poll, and a dead node's lease runs its full time.
- `storage.directUrl` is trusted only after it has heard a notification sent through `storage.url`.
  That shows that it leads to the same database, and not through a pooler in transaction mode.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial

import psycopg
import trio

from turnkeeper.errors import ConfigError, TurnkeeperError
from turnkeeper.storage.postgres.connection import Connection, name_of
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.schema import identifier, lock_of_node

logger = logging.getLogger(__name__)

CHANNEL = "('turnkeeper.' || current_schema())::name::text"
"""SQL for the name of the channel. Each schema has its own, since they share the database's."""
NODE_CHANNEL_PREFIX = "turnkeeper_"
"""With a node's id after it, the channel that only that node hears."""

_ECHO_SECONDS = 3
_MISCONFIGURED_SECONDS = 30
# The server must not end the session for being idle, nor keep it long after its machine has gone.
_KEEP = """SELECT set_config(name, wanted, false) FROM pg_catalog.pg_settings JOIN (VALUES
('idle_session_timeout', '0'), ('tcp_keepalives_idle', '30'), ('tcp_keepalives_interval', '10')
) AS ours (name, wanted) USING (name)"""
_LOCK = f"SELECT pg_advisory_lock_shared({lock_of_node('?::text')})"


class DirectConnection:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._trouble: str | None = None
        """Why the last attempt to connect failed."""

    @property
    def can_listen(self) -> bool:
        """Whether notifications can be expected. If not, news has to be polled for."""
        return self._has_an_address and not self._trouble

    async def listen(self, on_notification: Callable[[str], None]) -> None:
        """Pass on each notification. Returns if there is no connection, or when it breaks."""
        if not self._has_an_address:
            await trio.sleep(_MISCONFIGURED_SECONDS)
            return
        try:
            async with self.opened() as connection:
                await self._ask(connection, self._take_up)
                self._trouble = None
                while True:
                    on_notification(await connection.notification())
        except psycopg.Error:
            pass
        except TurnkeeperError as error:
            if self._database.direct_options:  # Otherwise the lease says so in the log.
                if not self._trouble:
                    logger.warning("Working without storage.directUrl. %s", error)
                self._trouble = str(error)
            if isinstance(error, ConfigError):
                await trio.sleep(_MISCONFIGURED_SECONDS)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Connection]:
        """A session of the server. Raises `ConfigError` if the address does not lead to one."""
        database, options = self._database, self._database.direct_options
        connection = await database.disk.run(partial(database.connect, options))
        with closing(connection.raw):
            if not options:
                is_a_session = not await self._ask(connection, lambda sql: sql.leads_to_a_pooler())
            else:
                is_a_session = await self._hears_the_pool(connection)
            if not is_a_session:
                raise ConfigError(
                    f"{name_of(options) if options else database.name} does not hear notifications "
                    f"that are sent through {database.name}. It must lead to the same database, on "
                    "the primary, and not through a pooler in transaction mode."
                )
            yield connection

    @property
    def _has_an_address(self) -> bool:
        return bool(self._database.direct_options) or not self._database.is_pooled

    async def _hears_the_pool(self, connection: Connection) -> bool:
        """The channel is used for nothing else, in case `LISTEN` stays in a pooler's session."""
        channel = f"turnkeeper_echo_{self._database.node_id}"
        await self._ask(connection, lambda sql: sql.execute(f"LISTEN {channel}"))
        notify = "SELECT pg_notify(?, '')"
        await self._database.run(lambda sql: sql.execute(notify, (channel,)), urgent=True)
        with trio.move_on_after(_ECHO_SECONDS):
            await connection.notification()
            return True
        return False

    def _take_up(self, sql: Connection) -> None:
        node = (self._database.node_id,)
        sql.execute(self._database.settings(local=False))
        sql.execute(_KEEP)
        sql.execute(_LOCK, node)
        sql.execute("UPDATE nodes SET holds_lock = true WHERE id = ?", node)
        (channel,) = sql.execute(f"SELECT {CHANNEL}").fetchone()
        sql.execute(f"LISTEN {identifier(channel)}; LISTEN {NODE_CHANNEL_PREFIX}{node[0]}")

    async def _ask(self, connection: Connection, job: Callable[[Connection], object]) -> object:
        database = self._database
        with database.watching(connection):
            try:
                return await database.disk.run(partial(job, connection))
            except psycopg.Error as error:
                raise database.translated(error, database.direct_options) from None
