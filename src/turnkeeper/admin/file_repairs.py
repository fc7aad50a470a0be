"""The doctor's checks of single files. Each can repair what it finds. All of this blocks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from msgspec.structs import replace

from turnkeeper.admin.findings import Finding, Kind
from turnkeeper.admin.row_repairs import rebuilt_rows, whole_rows
from turnkeeper.admin.transcript_repairs import mend, with_a_reply
from turnkeeper.clock import Clock
from turnkeeper.config.cutting import settings_files, without
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import CorruptStoreError, SessionBusyError, StorageError
from turnkeeper.runtime.handles.validate import injected_note
from turnkeeper.storage.backups import back_up, replace_file
from turnkeeper.storage.files.lock import LockFactory, WriteLock
from turnkeeper.storage.format.kinds import describe, read_name
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.table import parse_store, store_chunks
from turnkeeper.transcript.entries import VERSION, Header, iso_time
from turnkeeper.transcript.silence import TOKEN


class Repairs:
    def __init__(self, config: Config, clock: Clock, disk: Disk, *, fix: bool) -> None:
        self._config, self._clock, self._disk, self._fix = config, clock, disk, fix
        self._layout = Layout(config.state_dir)
        self._locks = LockFactory(disk, clock, config.session.write_lock)

    def settings(self) -> Iterator[Finding]:
        sessions = [root["session"] for root in settings_files(self._config.path)]
        nodes = [
            n for s in sessions for n in (s["maintenance"]["rotateBytes"], s["parentForkMaxTokens"])
        ]
        legacy = [node for node in nodes if node.is_set]
        for path, data in without(legacy).items():
            names = ", ".join(node.path for node in legacy if node.source == str(path))
            message = f"{path} has settings that no longer do anything: {names}."
            yield self._rewrite("legacy-setting", message, str(path), path.read_bytes(), data)

    def stores(self) -> Iterator[Finding]:
        for agent_id in self._disk.names(self._layout.agents):
            path = self._layout.store(agent_id)
            if self._disk.stamp(path) and (found := self._disk.read(path, "read-link")):
                try:
                    parse_store(found[0], path)
                except CorruptStoreError as error:
                    yield self._salvage(agent_id, found[0], error)

    def transcripts(self) -> Iterator[Finding]:
        """And their locks. One that a live process holds is passed over."""
        for folder in map(self._layout.sessions, self._disk.names(self._layout.agents)):
            for name in self._disk.names(folder):
                path = f"{folder}/{name}"
                try:
                    if name.endswith(".jsonl.lock"):
                        yield from self._disk.attempt(partial(self._lock, path))
                    elif read_name(name).kind == "transcript":
                        yield from self._disk.attempt(partial(self._transcript, path))
                except SessionBusyError:
                    continue
                except StorageError as error:
                    yield Finding("damaged-transcript", "problem", str(error))

    def _salvage(self, agent_id: str, data: bytes, error: CorruptStoreError) -> Finding:
        folder, rows = self._layout.sessions(agent_id), whole_rows(data)
        files = [describe(self._disk, folder, name) for name in self._disk.names(folder)]
        rebuilt = rebuilt_rows(data, rows, list(filter(None, files)), agent_id, folder)
        message = f"{error} Whole rows: {len(rows)}. Made from transcripts: {len(rebuilt)}."
        mended = b"".join(store_chunks(rows | rebuilt))
        finding = self._rewrite(
            "damaged-store", message, self._layout.store(agent_id), data, mended
        )
        return replace(finding, details=tuple(rebuilt))

    def _lock(self, path: str) -> list[Finding]:
        before = self._disk.stamp(path)
        self._locks.refuse_if_held(path)
        if before is None or self._disk.stamp(path) != before:
            return []
        if self._fix and self._disk.stamp(transcript := path.removesuffix(".lock")):
            with self._locked(transcript):
                pass  # Taking it over and letting go is the one safe way to remove it.
        elif self._fix:
            self._disk.remove(path)
        return [Finding("stale-lock", "fixed" if self._fix else "fixable", f"{path} is stale.")]

    def _transcript(self, path: str) -> list[Finding]:
        self._locks.refuse_if_held(f"{path}.lock")
        if not (found := self._disk.read(path)):
            return []
        data, stamp = found
        session_id = os.path.basename(path).removesuffix(".jsonl").rpartition("Z_")[2]
        began = iso_time(stamp.modified_ns // 1_000_000)
        header = Header(VERSION, session_id.partition("-topic-")[0], began, self._layout.state_dir)
        mended = mend(data, header)
        silence = injected_note(TOKEN, None, self._clock)
        silence = replace(silence, timestamp=iso_time(self._clock.now_ms()))
        answered = with_a_reply(mended.data if mended else data, silence)
        if mended:
            kind: Kind = "damaged-transcript"
            message, new = f"{path} has {'; '.join(mended.faults)}.", answered or mended.data
        elif answered:
            kind, new = "openclaw-empties", answered
            message = f"OpenClaw would empty {path}, which has no reply. --fix adds a silent one."
            if not self._fix:
                return [Finding(kind, "note", message)]
        else:
            return []
        with self._locked(path) if self._fix else nullcontext():
            if self._disk.stamp(path) != stamp:  # It is being written.
                return []
            return [self._rewrite(kind, message, path, data, new)]

    def _rewrite(self, kind: Kind, message: str, path: str, old: bytes, new: bytes) -> Finding:
        if not self._fix:
            return Finding(kind, "fixable", message)
        backup = back_up(self._disk, path, old, self._clock.now_ms())
        replace_file(self._disk, os.path.realpath(path), new)
        return Finding(kind, "fixed", message, backup=backup)

    @contextmanager
    def _locked(self, path: str) -> Iterator[None]:
        lock = WriteLock(path, self._locks, create=False)
        lock.enter()
        lock.leave()
        try:
            yield
        finally:
            lock.release()
