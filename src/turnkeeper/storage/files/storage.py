"""`Storage` on a state directory.

- The journal is where a change becomes durable. A row changes in memory only after its commit.
- A move to another transcript has three steps: write and sync the new file; commit the row, with a
  note of the old file; retire the old file and delete the note. The next start retires any file
  whose note is left, so a crash leaves exactly one current transcript.
- A label is reserved in memory during its commit, so two sessions cannot take the same one.
"""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError, TranscriptRetiredError, TurnkeeperError
from turnkeeper.runs.record import RunRecord
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.listing import Listed, Listing, Query
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.backups import move_to_trash, notes_in_trash
from turnkeeper.storage.batches import Lanes
from turnkeeper.storage.files import journal
from turnkeeper.storage.files.erasure import FileErasure
from turnkeeper.storage.files.journal import Commit, Journal, Unretired
from turnkeeper.storage.files.lock import LockFactory
from turnkeeper.storage.files.notes import FileNotes
from turnkeeper.storage.files.recall import RecallIndex
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.files.survey import FileSurvey
from turnkeeper.storage.files.transcript import FileTranscript
from turnkeeper.storage.format.layout import Layout, archive_path
from turnkeeper.storage.format.lines import OWNER, RETIRED, Opening, Owner, new_transcript
from turnkeeper.storage.format.patches import RowPatch, read_row
from turnkeeper.storage.format.table import RowTable, select_rows
from turnkeeper.storage.interface import Retirement, Transcript, Unindexed
from turnkeeper.storage.ownership import Ownership, SoleOwner
from turnkeeper.storage.passages import OutdatedError
from turnkeeper.storage.readers import TranscriptReaders
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.tables import SharedTables
from turnkeeper.storage.sql.usage import Ledger
from turnkeeper.storage.steady_clock import SteadyClock
from turnkeeper.storage.workspace import read_workspace
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.recall import Hit

if TYPE_CHECKING:
    from turnkeeper.storage.search import SearchIndex

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FileStorage(TranscriptReaders, SharedTables):
    """See `Storage` for what each method promises, and `open_files` for how to get one."""

    def __init__(
        self, config: Config, clock: Clock, disk: Disk, *, read_only: bool = False
    ) -> None:
        self.config, self.clock, self.disk = config, clock, disk
        TranscriptReaders.__init__(self, Layout(config.state_dir), disk)
        self.lanes = Lanes(disk)
        steady_clock = SteadyClock(clock)
        transact = self._read if read_only else self._execute
        self.usage = Ledger(clock, transact, self._read, partial(self._commit, Commit()))
        self.journal = Journal(self.layout, disk, steady_clock, self.usage, self._apply)
        SharedTables.__init__(self, transact, steady_clock)
        self.stores: dict[str, Store] = {}
        self.on_edited: Callable[[Collection[str]], None] = lambda keys: None
        self.ownership: Ownership = SoleOwner(self.refresh_row)
        self.locks = LockFactory(disk, clock, config.session.write_lock, self.layout.spare_locks)
        self.recall = RecallIndex(self.layout, disk)
        self._at_search_index = trio.Lock()
        self._claimed_labels: dict[tuple[str, str], str] = {}

    def add_store(self, agent_id: str) -> Store:
        store = self.stores[agent_id] = Store(
            self.layout.store(agent_id),
            self.disk,
            self.clock,
            partial(self.journal.written, agent_id),
            lambda keys: self.on_edited(keys),
        )
        return store

    # Rows

    async def refresh(self, agent_id: str | None = None) -> None:
        for name, store in self.stores.items():
            if agent_id in (None, name):
                await store.refresh()

    async def refresh_row(self, key: str) -> None:
        if store := self.stores.get(agent_of(key)):
            await store.refresh()

    async def read_row(self, key: str) -> Row | None:
        await self.refresh_row(key)
        return self.row(key)

    async def read_rows(self, keys: Collection[str]) -> dict[str, bytes]:
        for agent_id in dict.fromkeys(map(agent_of, keys)):
            await self.refresh(agent_id)
        return {key: data for key in keys if (data := self.row_json(key))}

    def row(self, key: str) -> Row | None:
        store = self.stores.get(agent_of(key))
        return store.table.row(key) if store else None

    own_row = row

    def tables(self) -> Mapping[str, RowTable]:
        return {name: store.table for name, store in self.stores.items()}

    def row_json(self, key: str) -> bytes | None:
        store = self.stores.get(agent_of(key))
        return store.table.rows.get(key) if store else None

    async def select(self, query: Query) -> Listing:
        return select_rows(self.tables(), query)

    async def row_counts(self) -> dict[str, int]:
        return {name: len(table.rows) for name, table in self.tables().items()}

    async def keys_matching(self, agent_id: str, pattern: str) -> list[str]:
        store = self.stores.get(agent_id)
        return store.table.keys_matching(pattern) if store else []

    async def rows_below(self, keys: Collection[str]) -> Sequence[Listed]:
        parents = set(keys)
        return [
            Listed(key, agent_id, read_row(table.rows[key]))
            for agent_id, table in self.tables().items()
            for key, facts in table.facts.items()
            if facts.spawned_by in parents or facts.parent_session_key in parents
        ]

    async def label_holder(self, agent_id: str, label: str) -> str | None:
        return self.label_owner(agent_id, label)

    def label_owner(self, agent_id: str, label: str) -> str | None:
        claimed = self._claimed_labels.get((agent_id, label))
        return claimed or self._store(agent_id).table.labels.get(label)

    def located(self, key: str, row: Row) -> Row:
        path = self.layout.transcript(key, row)
        return row if row.session_file == path else replace(row, session_file=path)

    async def foreign_locks(self, keys: Sequence[str]) -> dict[str, int]:
        paths = {key: self.layout.transcript(key, row) for key in keys if (row := self.row(key))}
        return await self.disk.run(partial(self.locks.other_holders, paths)) if paths else {}

    def location(self, agent_id: str) -> str:
        return self.layout.store(agent_id)

    def tables_at(self) -> tuple[str, str]:
        return "sqlite", self.layout.journal

    # Runs

    async def accept(
        self, run: RunRecord, row: Row | None = None, cap: int | None = None
    ) -> RunRecord | None:
        return await self._commit(Commit(run, patch=self._patch(run.session_key, row)))

    async def commit(
        self, key: str, runs: Sequence[RunRecord] = (), row: Row | None = None
    ) -> None:
        await self._commit(Commit(runs=runs, patch=self._patch(key, row)))

    async def abandoned_runs(self) -> Sequence[RunRecord]:
        return await self.unfinished_runs()

    # Transcripts

    def transcript(self, key: str, row: Row) -> Transcript:
        opening = partial(new_transcript, self.config, self.clock, key, row)
        return FileTranscript(self.layout.transcript(key, row), self.lanes, self.locks, opening)

    async def move(
        self,
        key: str,
        row: Row | None,
        entries: Sequence[Entry] = (),
        *,
        old: Transcript | None = None,
        retirement: Retirement = "rotated",
        parent: str | None = None,
        runs: Sequence[RunRecord] = (),
    ) -> None:
        assert old is None or isinstance(old, FileTranscript)
        name = os.path.basename(old.path) if old else None
        if row:
            row = self.located(key, row)
            previous = None if retirement == "deleted" else name
            lines = partial(
                new_transcript, self.config, self.clock, key, row, entries, parent, previous
            )
            await self.disk.run(partial(self._write_new, self.layout.transcript(key, row), lines))
        if old and retirement == "deleted":
            await self._name_owner(key, old)
        retiring = (agent_of(key), name, retirement) if name else None
        patch = self._patch(key, row) if row else RowPatch.between(key, self.row(key), None)
        await self._commit(Commit(runs=runs, patch=patch, retire=retiring))
        if retiring:
            await self.retire(retiring, old)
        if row is None:
            await self.recall.forget(key)
            with suppress(TurnkeeperError):  # It is deleted. The next search removes it too.
                await self.unindex(lambda index: index.forget(key))

    async def retire(self, what: Unretired, held: FileTranscript | None = None) -> None:
        """Close a transcript that its row has left. If this fails, the next start tries again."""
        agent_id, name, reason = what
        path = f"{self.layout.sessions(agent_id)}/{name}"
        old = held or FileTranscript(path, self.lanes, self.locks, None)
        try:
            try:
                if reason == "rotated":
                    await old.append([Entry("custom", self.clock.new_id(), custom_type=RETIRED)])
                else:
                    await old.rename(archive_path(path, reason, self.steady_clock.stamp_ms()))
            except TranscriptRetiredError:
                pass  # It was done before a crash.
            finally:
                await old.release()
            await self.journal.retired(agent_id, name)
        except TurnkeeperError as error:
            logger.warning("%s could not be retired yet: %s", path, error)

    async def search(
        self, key: str, row: Row, query: str, around: str | None = None
    ) -> Sequence[Hit]:
        return await self.recall.search(key, row, query, around)

    async def prepare_search(self, key: str, row: Row) -> None:
        await self.recall.update(key, row)

    def unindexed(self) -> Unindexed:
        from turnkeeper.storage.files.unindexed import FileUnindexed

        return FileUnindexed(self)

    async def use_search_index(self, job: "Callable[[SearchIndex], T]", *, writes: bool) -> T:
        from turnkeeper.storage.files.search import use_index

        async with self._at_search_index:
            return await self.disk.run(partial(use_index, self.disk, self.layout, job))

    # Removing

    async def unindex(self, job: "Callable[[SearchIndex], None]", *, scrubs: bool = False) -> None:
        """Take something out of the index of all sessions, if there is one."""

        def remove() -> None:
            if self.disk.stamp(self.layout.search_index):
                from turnkeeper.storage.files.search import scrub_index, use_index

                with suppress(OutdatedError):  # The whole index is gone.
                    use_index(self.disk, self.layout, job)
                    if scrubs:
                        scrub_index(self.disk, self.layout)

        async with self._at_search_index:
            await self.disk.run(remove)

    def survey(self, agent_id: str) -> FileSurvey:
        return FileSurvey.of(self, agent_id)

    def erasure(self, key: str) -> FileErasure:
        return FileErasure(self, key)

    async def close_agent(self, agent_id: str, keys: Collection[str], trash: str | None) -> None:
        await self._store(agent_id).flush()
        if trash:
            # A new dict, because another task may be iterating over the old one.
            self.stores = {name: store for name, store in self.stores.items() if name != agent_id}
            places = {f"{self.layout.agents}/{agent_id}": "agent"}
            places |= notes_in_trash(self.layout, keys)
            await self.disk.run(partial(move_to_trash, self.disk, trash, places))

    # The workspace

    def notes(self, key: str, workspace: Path | None) -> FileNotes:
        folder = f"{workspace}/memory" if workspace else self.layout.private_notes(key)
        return FileNotes(folder, self.disk)

    async def workspace_files(self, workspace: Path, names: Sequence[str]) -> Mapping[str, str]:
        return await self.lanes.quick(partial(read_workspace, self.disk, workspace, names))

    async def _execute(self, statements: Callable[[Sql], T]) -> T:
        return await self.journal.execute(statements)

    async def _read(self, statements: Callable[[Sql], T]) -> T:
        return await self.disk.run(partial(journal.read, self.disk, self.layout, statements))

    def _store(self, agent_id: str) -> Store:
        if store := self.stores.get(agent_id):
            return store
        raise InvalidRequestError(f"There is no agent {agent_id!r}.")

    def _patch(self, key: str, row: Row | None) -> RowPatch | None:
        if not row:
            return None
        before = self.row(key)
        return RowPatch.between(
            key, before, self.steady_clock.stamped(self.located(key, row), before)
        )

    async def _commit(self, commit: Commit) -> RunRecord | None:
        patch = commit.patch
        if not (patch and patch.fields and (label := patch.fields.get("label"))):
            return await self.journal.commit(commit)
        self._claimed_labels[claim := (agent_of(patch.key), label)] = patch.key
        try:
            return await self.journal.commit(commit)
        finally:
            self._claimed_labels.pop(claim, None)

    def _apply(self, number: int, patch: RowPatch) -> None:
        self._store(agent_of(patch.key)).apply(number, patch)

    async def _name_owner(self, key: str, old: Transcript) -> None:
        """Write the session's key in a transcript that OpenClaw began, so erasure can find it."""
        if old.size_bytes and not any(entry.custom_type == OWNER for entry in old.context.entries):
            named = msgspec.to_builtins(Owner(key))
            await old.append([Entry("custom", self.clock.new_id(), custom_type=OWNER, data=named)])

    def _write_new(self, path: str, lines: Opening) -> None:
        self.disk.make_folder(folder := os.path.dirname(path))
        self.disk.write_new(path, [lines().data])
        self.disk.sync_folder(folder)
