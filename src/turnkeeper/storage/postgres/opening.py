"""Joining and leaving the runtimes that share a database."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import trio

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.storage.files.batches import serving
from turnkeeper.storage.files.disk import Disk
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.schema import migrate
from turnkeeper.storage.postgres.storage import DatabaseStorage
from turnkeeper.tasks import open_services


@asynccontextmanager
async def open_database(url: str, disk: Disk) -> AsyncIterator[Database]:
    """A database whose tables are up to date."""
    watching = trio.CancelScope(shield=True)  # Those who clean up must not hang on a connection.

    async def watch(database: Database) -> None:
        with watching:
            await database.cut_silent_connections()

    with closing(Database(url, disk)) as database:
        async with open_services() as nursery:
            nursery.start_soon(watch, database)
            try:
                await database.transact(migrate)
                yield database
            finally:
                watching.cancel()


@asynccontextmanager
async def open_postgres(
    url: str, config: Config, clock: Clock, disk: Disk
) -> AsyncIterator[DatabaseStorage]:
    async with open_database(url, disk) as database:
        storage = DatabaseStorage(config, clock, disk, database)
        peers = storage.node.peers
        async with serving(storage.rows.batcher, storage.node.batcher):
            await storage.refresh()
            await peers.join()
            try:
                async with open_services() as nursery:
                    nursery.start_soon(peers.keep_lease, clock)
                    yield storage
            finally:
                await peers.depart()
