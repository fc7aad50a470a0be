"""One agent's `sessions.json` and sessions folder, for maintenance. It reads all of them."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from turnkeeper.disk import Disk
from turnkeeper.sessions.inventory import Inventory, StoredFile, StoredRow
from turnkeeper.sessions.limits import Limits
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.format.kinds import describe, read_name
from turnkeeper.storage.survey import FolderSurvey

if TYPE_CHECKING:
    from turnkeeper.storage.files.storage import FileStorage


class FileSurvey(FolderSurvey):
    _disk: Disk
    _of: "tuple[FileStorage, str] | None" = None
    """The storage and the agent, unless the store is outside any state directory."""

    def __init__(
        self,
        disk: Disk,
        store: Store,
        main_key: str,
        key_prefix: str = "agent:",
        others: Sequence[Store] = (),
    ) -> None:
        super().__init__(disk, store.path, main_key, key_prefix)
        self._store, self._others = store, others
        self._whole: Inventory | None = None

    @classmethod
    def of(cls, storage: "FileStorage", agent_id: str) -> "FileSurvey":
        others = [store for name, store in storage.stores.items() if name != agent_id]
        main_key = storage.config.session.main_key
        survey = cls(storage.disk, storage.stores[agent_id], main_key, f"agent:{agent_id}:", others)
        survey._of = storage, agent_id
        return survey

    async def rows(self, wanted: Callable[[str], bool] = bool) -> list[StoredRow]:
        return await self._stored_rows(dict(self._store.table.rows), wanted)

    async def files(self) -> list[StoredFile]:
        return await self._each(await self._names(), partial(describe, self._disk, self.folder))

    async def lent(self) -> list[str]:
        forks = [
            (os.path.dirname(store.path), key, store.table.rows[key])
            for store in self._others
            for key, facts in store.table.facts.items()
            if facts.parent_session_key or facts.spawned_by
        ]
        return await self._each(forks, lambda fork: self._borrowed(*fork))

    async def count_capped(self, limits: Limits) -> None:
        return None

    async def rows_naming(self, names: Collection[str]) -> list[StoredRow]:
        return await self.rows()

    async def around(self, key: str, row: Row | None) -> Inventory:
        return await self._inventory()

    async def keys_starting(self, prefixes: Collection[str]) -> set[str]:
        whole = await self._inventory()
        return {*(row.key for row in whole.rows), *(f.owner for f in whole.files if f.owner)}

    async def used_bytes(self) -> int:
        return sum(await self._each(await self._names(), self._size))

    async def oldest_archive(self) -> int | None:
        def archived_at(name: str) -> int | None:
            return read_name(name).archived_at if name.endswith("Z") else None

        times = await self._each(await self._names(), archived_at)
        return min(times, default=None)

    async def _inventory(self) -> Inventory:
        """It is read once, however many sessions are asked about."""
        self._whole = self._whole or Inventory(await self.rows(), await self.files())
        return self._whole

    async def _remove(self, names: list[str]) -> None:
        await self._each(names, lambda name: self._disk.remove(f"{self.folder}/{name}"))
        await self._disk.run(partial(self._disk.sync_folder, self.folder))
        if self._of:
            storage, agent_id = self._of
            await storage.unindex(lambda index: index.forget_files(agent_id, names))

    def _size(self, name: str) -> int:
        stamp = self._disk.stamp(f"{self.folder}/{name}")
        return stamp.size if stamp else 0
