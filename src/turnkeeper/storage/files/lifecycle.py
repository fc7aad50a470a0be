"""Starting and stopping the actors of a state directory."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import trio

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import CorruptStoreError, TurnkeeperError
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.batches import serving
from turnkeeper.storage.files.state_lock import (
    claim_state_dir,
    refuse_beside_openclaw,
    refuse_openclaw_databases,
    release_state_dir,
)
from turnkeeper.storage.files.storage import FileStorage
from turnkeeper.storage.format.patches import RowPatch
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

OPENCLAW_CHECK_SECONDS = 2


@asynccontextmanager
async def open_files(config: Config, clock: Clock, disk: Disk) -> AsyncIterator[FileStorage]:
    """Lock a state directory, and serve it for the length of the block.

    Raises `StorageError` out of the block if a sync fails, if the journal is removed, or if
    OpenClaw's gateway starts on the same directory.
    """
    storage = FileStorage(config, clock, disk)
    with ExitStack() as held:

        def claim() -> list[tuple[int, RowPatch]]:
            refuse_openclaw_databases(disk, storage.layout)
            refuse_beside_openclaw(disk, config)
            held.callback(release_state_dir, disk, claim_state_dir(disk, storage.layout))
            storage.locks.files.prepare()
            held.callback(storage.locks.files.clear)
            held.callback(storage.journal.close)
            return storage.journal.open()

        await _load_stores(storage, await disk.run(claim))
        async with serving(storage.journal.batcher, *storage.lanes.batchers):
            await storage.resume_clock()
            for unretired in await storage.journal.unretired():
                await storage.retire(unretired)
            try:
                async with open_services() as nursery:
                    nursery.start_soon(_keep_watch, storage)
                    for store in storage.stores.values():
                        nursery.start_soon(store.serve)
                    yield storage
            finally:
                storage.recall.close()
                with trio.CancelScope(shield=True):
                    await _save_stores(storage)
    if failure := disk.failure or storage.journal.failure:
        raise failure


@asynccontextmanager
async def read_files(config: Config, clock: Clock, disk: Disk) -> AsyncIterator[FileStorage]:
    """The rows as they are now, and the transcripts, for reading. Safe beside a live runtime."""
    storage = FileStorage(config, clock, disk, read_only=True)

    def unwritten() -> list[tuple[int, RowPatch]]:
        refuse_openclaw_databases(disk, storage.layout)
        try:
            exists = disk.stamp(storage.layout.journal)
            return storage.journal.open(read_only=True) if exists else []
        finally:
            storage.journal.close()

    await _load_stores(storage, await disk.run(unwritten))
    async with serving(*storage.lanes.batchers):
        yield storage


async def _load_stores(storage: FileStorage, patches: list[tuple[int, RowPatch]]) -> None:
    disk, layout = storage.disk, storage.layout

    def agents_on_disk() -> list[str]:
        return [name for name in disk.names(layout.agents) if disk.stamp(layout.store(name))]

    patched = (agent_of(patch.key) for _, patch in patches)
    for agent_id in sorted({*storage.config.agents, *patched, *await disk.run(agents_on_disk)}):
        try:
            await disk.run(storage.add_store(agent_id).load)
        except CorruptStoreError as error:
            advice = "Nothing was changed. Mend it, or run: turnkeeper doctor --fix"
            raise CorruptStoreError(f"{error} {advice}") from None
    # A row can be made, deleted by hand and made again. The journal has no record of the deletion,
    # so only the last patch that makes a row is applied.
    last_made = {patch.key: number for number, patch in patches if patch.makes_row}
    for number, patch in patches:
        if not patch.makes_row or number == last_made[patch.key]:
            storage.stores[agent_of(patch.key)].apply(number, patch)


async def _save_stores(storage: FileStorage) -> None:
    for store in storage.stores.values():
        try:
            await store.flush()
        except TurnkeeperError as error:
            logger.error("Could not save %s; the journal has the changes. %s", store.path, error)


async def _keep_watch(storage: FileStorage) -> None:
    disk = storage.disk
    while True:
        with trio.move_on_after(OPENCLAW_CHECK_SECONDS):
            await disk.failed.wait()
        if disk.failure:
            raise disk.failure
        storage.journal.check_in_place()
        await storage.lanes.quick(partial(refuse_beside_openclaw, disk, storage.config))
