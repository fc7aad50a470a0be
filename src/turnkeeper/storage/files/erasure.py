"""Removing every trace of one session from a state directory.

The traces are recorded first, under `turnkeeper/erasing/`, and that record is removed last. Each
step between can be repeated. The store is flushed before the journal is scrubbed, because the
journal keeps a row's patches until the store's file has them.
"""

import os
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from turnkeeper.errors import CorruptStoreError
from turnkeeper.sessions.inventory import Inventory, StoredFile
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.listing import Listed
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.backups import UNFINISHED, replace_file, trashed
from turnkeeper.storage.erasure import Traces, clean_logs, find_traces
from turnkeeper.storage.files.salvage import pieces
from turnkeeper.storage.files.survey import FileSurvey
from turnkeeper.storage.format.kinds import describe, read_name
from turnkeeper.storage.format.patches import read_facts
from turnkeeper.storage.format.table import parse_store, store_chunks

if TYPE_CHECKING:
    from turnkeeper.storage.files.storage import FileStorage

_STORE_BEING_WRITTEN = "sessions.json.turnkeeper.tmp"


class FileErasure:
    """See `Erasure`."""

    def __init__(self, storage: "FileStorage", key: str) -> None:
        self._storage, self._disk, self._layout = storage, storage.disk, storage.layout
        self._key, self._agent_id = key, agent_of(key)
        self._notes = self._layout.private_notes(key)
        self._record = f"{self._layout.own}/erasing/{os.path.basename(self._notes)}.json"
        self._folder = self._layout.sessions(self._agent_id)
        self.traces = Traces()
        self.unattributed: Sequence[str] = ()

    @property
    def forks(self) -> Collection[str]:
        return self.traces.forks

    async def find(self) -> None:
        row, inventory = self._storage.row(self._key), Inventory(())
        if self._agent_id in self._storage.stores:
            survey = FileSurvey.of(self._storage, self._agent_id)
            inventory = Inventory(await survey.rows(), await survey.files())
        below = await self._storage.rows_below([self._key])
        await self._disk.run(partial(self._find, row, inventory, below))

    async def finish(self) -> int:
        await self._storage.usage.save()  # So that no charge brings the name back.
        if store := self._storage.stores.get(self._agent_id):
            await store.flush()  # The journal keeps a row's patches until the file has them.
        await self._storage.recall.forget(self._key)
        count = await self._disk.run(self._remove_files)
        await self._storage.unindex(lambda index: index.forget(self._key), scrubs=True)
        await self._storage.journal.erase(self._key)
        mentions = self.traces.mentions(self._key)
        await self._disk.run(partial(clean_logs, self._disk, self._layout, mentions))
        await self._disk.run(partial(self._disk.remove, self._record))
        return count

    # The rest runs off the loop.

    def _find(self, row: Row | None, inventory: Inventory, below: Sequence[Listed]) -> None:
        disk, key = self._disk, self._key
        earlier = disk.read(self._record)
        inventory = Inventory(inventory.rows, [*inventory.files, *self._trashed_files()])
        self.traces, self.unattributed = find_traces(
            disk, self._layout, key, row, inventory, below, earlier[0] if earlier else None
        )
        disk.make_folder(os.path.dirname(self._record))
        replace_file(disk, self._record, msgspec.json.encode(self.traces))

    def _trashed_files(self) -> list[StoredFile]:
        found = (
            describe(self._disk, folder, name)
            for folder in self._folders()[1:]
            for name in self._disk.names(folder)
        )
        return list(filter(None, found))

    def _folders(self) -> list[str]:
        trash = trashed(self._disk, self._layout, self._agent_id)
        return [self._folder, *(f"{folder}/agent/sessions" for folder in trash)]

    def _remove_files(self) -> int:
        disk, paths = self._disk, list[str]()
        for folder in self._folders():
            for name in disk.names(folder):
                if read_name(_without_suffix(name)).transcript in self.traces.transcripts:
                    paths.append(f"{folder}/{name}")
                elif name.startswith("sessions.json.") and name != _STORE_BEING_WRITTEN:
                    self._clean_copy(f"{folder}/{name}")
        notes = os.path.relpath(self._notes, self._layout.own)
        for home in (self._layout.own, *trashed(disk, self._layout, self._agent_id)):
            paths += [f"{home}/{notes}/{name}" for name in disk.names(f"{home}/{notes}")]
        paths += self._journal_backups()
        for path in paths:
            if path.endswith(".lock"):  # Another process may be writing to an earlier transcript.
                self._storage.locks.refuse_if_held(path)
        for path in paths:
            disk.remove(path)
        for folder in {os.path.dirname(path) for path in paths}:
            disk.sync_folder(folder)
        return len(paths)

    def _journal_backups(self) -> list[str]:
        """A damaged journal cannot be edited, nor its text attributed, so each copy goes whole."""
        folder, name = os.path.split(self._layout.journal)
        return [
            f"{folder}/{each}" for each in self._disk.names(folder) if each.startswith(f"{name}.")
        ]

    def _clean_copy(self, path: str) -> None:
        """Take the row out of a kept copy of the store, and leave the other rows."""
        if not (found := self._disk.read(path)):
            return
        data, mentions = found[0], self.traces.mentions(self._key)

        def is_ours(key: str | None, row: bytes) -> bool:
            return key == self._key or read_facts(row).session_id in self.traces.ids

        try:
            rows = parse_store(data, path)
        except CorruptStoreError:
            cleaned = b"".join(
                piece.data
                for piece in pieces(data)
                if piece.key != self._key
                if not (is_ours(piece.key, piece.row) if piece.row else mentions.search(piece.data))
            )
        else:
            others = {key: row for key, row in rows.items() if not is_ours(key, row)}
            cleaned = data if len(others) == len(rows) else b"".join(store_chunks(others))
        if cleaned != data:
            replace_file(self._disk, path, cleaned)


def _without_suffix(name: str) -> str:
    return name.removesuffix(".lock").removesuffix(UNFINISHED)
