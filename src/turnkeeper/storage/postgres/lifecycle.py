"""Joining and leaving the runtimes that share a database."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import trio

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.storage.batches import serving
from turnkeeper.storage.postgres.database import STATEMENT_SECONDS, Database
from turnkeeper.storage.postgres.schema import advance_sequences, is_outdated, migrate
from turnkeeper.storage.postgres.storage import DatabaseStorage
from turnkeeper.storage.postgres.vacuum import keep_vacuumed
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.tasks import open_services

_LONGER_LIMITS = """SET LOCAL statement_timeout = 0;
SET LOCAL idle_in_transaction_session_timeout = '1min'"""


@asynccontextmanager
async def reach_database(database: Database) -> AsyncIterator[Database]:
    """Cut the connections of `database` when they fall silent, and close them after the block."""
    watching = trio.CancelScope(shield=True)  # Those who clean up must not hang on a connection.

    async def watch(database: Database) -> None:
        with watching:
            while True:
                await trio.sleep(STATEMENT_SECONDS / 10)
                database.cut_silent_connections()

    with closing(database):
        async with open_services() as nursery:
            nursery.start_soon(watch, database)
            try:
                yield database
            finally:
                watching.cancel()


@asynccontextmanager
async def open_database(
    url: str, disk: Disk, schema: str | None = None, direct_url: str | None = None
) -> AsyncIterator[Database]:
    """A database whose tables are up to date."""
    async with reach_database(Database(url, disk, schema, direct_url)) as database:
        if await database.run(lambda sql: is_outdated(database.schema, sql)):
            await _upgrade(Database(url, disk, database.schema))
        else:
            await database.transact(lambda sql: migrate(database.schema, sql))
        yield database


async def _upgrade(database: Database) -> None:
    """Migrate with no limit on a statement's time: indexing a large table may take minutes."""

    def upgrade(sql: Sql) -> None:
        sql.execute(_LONGER_LIMITS)
        migrate(database.schema, sql)

    with closing(database):  # Not `reach_database`, which would cut a silent connection.
        await database.transact(upgrade)


@asynccontextmanager
async def read_postgres(
    url: str, config: Config, clock: Clock, disk: Disk
) -> AsyncIterator[DatabaseStorage]:
    """For reading. No other node hears of this one."""
    schema, direct_url = config.storage.schema, config.storage.direct_url
    async with open_database(url, disk, schema, direct_url) as database:
        storage = DatabaseStorage(config, clock, disk, database)
        async with serving(storage.rows.batcher):
            yield storage


@asynccontextmanager
async def open_postgres(
    url: str, config: Config, clock: Clock, disk: Disk
) -> AsyncIterator[DatabaseStorage]:
    async with read_postgres(url, config, clock, disk) as storage, serving(storage.node.batcher):
        try:
            await storage.database.transact(advance_sequences)
            await storage.resume_clock()
            await storage.node.peers.join()
            async with open_services() as nursery:
                nursery.start_soon(storage.node.lease.keep)
                nursery.start_soon(keep_vacuumed, storage.database, storage.steady_clock)
                nursery.start_soon(storage.handouts.keep_swept)
                yield storage
        finally:
            await storage.node.peers.depart()
