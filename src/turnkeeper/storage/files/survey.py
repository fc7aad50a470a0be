"""One agent's `sessions.json` and sessions folder, for maintenance."""

from functools import partial
from typing import TYPE_CHECKING

from turnkeeper.disk import Disk
from turnkeeper.storage.survey import FolderSurvey

if TYPE_CHECKING:
    from turnkeeper.storage.files.storage import FileStorage


class FileSurvey(FolderSurvey):
    _disk: Disk
    _of: "tuple[FileStorage, str] | None" = None
    """The storage and the agent, unless the store is outside any state directory."""

    @classmethod
    def of(cls, storage: "FileStorage", agent_id: str) -> "FileSurvey":
        others = [store for name, store in storage.stores.items() if name != agent_id]
        main_key = storage.config.session.main_key
        survey = cls(storage.disk, storage.stores[agent_id], main_key, f"agent:{agent_id}:", others)
        survey._of = storage, agent_id
        return survey

    async def _remove(self, names: list[str]) -> None:
        await self._each(names, lambda name: self._disk.remove(f"{self.folder}/{name}"))
        await self._disk.run(partial(self._disk.sync_folder, self.folder))
        if self._of:
            storage, agent_id = self._of
            await storage.unindex(lambda index: index.forget_files(agent_id, names))
