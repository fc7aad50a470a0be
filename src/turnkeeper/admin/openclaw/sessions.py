"""Bringing one agent's sessions, from SQLite and from files. All of this blocks.

A session's files are written and synced before its row is stored, and no file is overwritten. So
an import that was cut short can be run again. Whatever cannot be read is named in `Imported.lost`.
"""

import re
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.admin.openclaw.conversion import Transcript, row_of, split_at_reset, transcript_of
from turnkeeper.admin.openclaw.copier import Copier
from turnkeeper.admin.openclaw.database import (
    NEWEST_SCHEMA,
    UNREADABLE,
    SessionTables,
    open_snapshot,
    unpacked,
)
from turnkeeper.admin.openclaw.report import Imported, Progress
from turnkeeper.admin.row_repairs import repointed, whole_rows
from turnkeeper.disk import Disk
from turnkeeper.errors import CorruptStoreError
from turnkeeper.sessions.keys import name_of
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.layout import archive_path, transcript_name
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.format.table import parse_store

_PACKED_ARCHIVE = re.compile(r"([^/\0]+\.jsonl\.(?:reset|deleted)\.[\dT.-]+Z)(?:\.\w+)*")
"""Its group is the name that the archive has here, where it is not compressed."""
_PATHS_IN_A_HEADER = re.compile(rb'("(?:parentSession|runtimeFile)"\s*:\s*)("(?:[^"\\]|\\.)*")')


class AgentImport:
    """Copies an agent's transcripts into `store`'s folder, and gathers the `rows` to add to it."""

    def __init__(self, agent_id: str, store: Store, disk: Disk, report: Imported) -> None:
        self._agent_id, self._disk, self._report = agent_id, disk, report
        self._keys_here, self._folder = store.table.rows, Path(store.path).parent
        self._ids_here = {
            session_id
            for row in map(read_row, store.table.rows.values())
            for session_id in (row.session_id, *(row.usage_family_session_ids or ()))
        }
        names = map(read_name, disk.names(str(self._folder)))
        self._retired = {name.transcript for name in names if name.kind in ("reset", "deleted")}
        """Transcripts that were reset or deleted here, which must not come back."""
        self._in_databases: set[str] = set()
        """The names of the transcripts that SQLite has. A file of that name is an older copy."""
        self._copier = Copier(disk)
        self.rows: dict[str, bytes] = {}

    def from_database(self, path: Path) -> Iterator[Progress]:
        """Bring the sessions of OpenClaw 2026.9, one for each step."""
        try:
            with open_snapshot(self._disk, path) as snapshot:
                if "transcript_events" not in snapshot.tables:
                    return  # OpenClaw 2026.7 has this database too, for other things.
                if "session_nodes" not in snapshot.tables:
                    raise sqlite3.NotSupportedError(
                        "this is a beta's format; update OpenClaw first"
                    )
                tables = SessionTables(snapshot)
                self._warn_of(tables, path)
                keys = tables.keys()
                for done, key in enumerate(keys, 1):
                    self._bring_session(tables, key)
                    yield Progress(f"sessions of agent {self._agent_id}", done, len(keys))
        except UNREADABLE as error:
            self._report.lost.append(f"The sessions in {path}: {error}.")

    def from_files(self, path: Path) -> Iterator[Progress]:
        """Bring the store at `path` and the files beside it, one file for each step."""
        yield from self._copy_folder(path.parent)
        theirs = self._read_store(path)
        for _ in self._copy_folder(path.parent):  # Transcripts that OpenClaw began meanwhile.
            pass
        for key, data in theirs.items():
            row = read_row(data)
            name = transcript_name(key, row)
            if name in self._in_databases or not data.startswith(b"{"):
                continue
            if not self._is_here(key, row):
                self.rows[self._free_key(key)] = repointed(data, str(self._folder))
                if row.session_file and Path(row.session_file).match("agents/*/sessions/*.jsonl"):
                    self._copier.file(Path(row.session_file), self._folder / name)

    def finish(self) -> None:
        """Make the files durable, and count them. The rows may be stored after this."""
        self._copier.sync(self._folder)
        self._report.sessions += len(self.rows)
        self._report.files += self._copier.count
        self._report.lost += self._copier.skipped

    def _bring_session(self, tables: SessionTables, key: str) -> None:
        written = tables.row(key)
        current_id = tables.current_ids[key] if written else None
        earlier = [each for each in tables.windows[key] if each.session_id != current_id]
        ids = [window.session_id for window in earlier] + ([current_id] if current_id else [])
        self._in_databases.update(transcript_name(key, Row(each)) for each in ids)
        if current_id and self._is_here(key, Row(current_id)):
            return
        new_key = self._free_key(key) if current_id else key
        previous = self._bring_archives(tables, key, new_key)
        for window in earlier:
            if transcript := self._read(tables, key, window.session_id):
                reason = "reset" if current_id else "deleted"
                name = transcript_name(key, Row(window.session_id))
                data = transcript.file(window.session_id, new_key, previous)
                self._write_archive(name, reason, data, transcript.ended_at or window.created_at)
                previous = name
        # A row without its transcript would pass for a whole session, and bar a later import.
        if written and current_id and (transcript := self._read(tables, key, current_id)):
            row = self._read_row(key, written, current_id)
            path = self._write_current(transcript, current_id, new_key, previous)
            self.rows[new_key] = jsontext.encode(row | {"sessionFile": str(path)})

    def _bring_archives(self, tables: SessionTables, key: str, new_key: str) -> str | None:
        """Returns the name of the newest one that the session's search should reach."""
        previous = None
        for archive in tables.archives[key]:
            try:
                transcript = transcript_of(tables.archived_lines(archive))
            except UNREADABLE as error:
                self._report.lost.append(f"{key}: the archive {archive.name}: {error}.")
                continue
            data = transcript.file(archive.session_id, new_key, previous)
            plain = transcript_name(key, Row(archive.session_id))
            usual = archive_path(plain, archive.reason, archive.created_at)
            name = named[1] if (named := _PACKED_ARCHIVE.fullmatch(archive.name)) else usual
            self._copier.write(self._folder / name, data, archive.created_at)
            # What came before a delete was another conversation under the same key.
            previous = read_name(name).transcript if archive.reason == "reset" else None
        return previous

    def _write_current(
        self, transcript: Transcript, session_id: str, key: str, previous: str | None
    ) -> Path:
        if split := split_at_reset(transcript):
            earlier_id = f"{session_id[:100]}-earlier"
            data = split.before.file(earlier_id, key, previous)
            transcript, previous = split.after, transcript_name(key, Row(earlier_id))
            self._write_archive(previous, "reset", data, split.reset_at or 0)
        path = self._folder / transcript_name(key, Row(session_id))
        self._copier.write(path, transcript.file(session_id, key, previous), transcript.ended_at)
        return path

    def _write_archive(self, name: str, reason: str, data: bytes, at_ms: int) -> None:
        if name not in self._retired:
            self._copier.write(self._folder / archive_path(name, reason, at_ms), data, at_ms)

    def _read(self, tables: SessionTables, key: str, session_id: str) -> Transcript | None:
        try:
            return transcript_of(tables.lines(session_id))
        except UNREADABLE as error:
            self._report.lost.append(f"{key}: the transcript {session_id}: {error}.")
            return None

    def _read_row(self, key: str, written: str, session_id: str) -> dict[str, Any]:
        try:
            return row_of(written, session_id)
        except msgspec.DecodeError:
            self._report.problems.append(f"{key} came without its settings: its row is damaged.")
            return {"sessionId": session_id}

    def _warn_of(self, tables: SessionTables, path: Path) -> None:
        if tables.schema > NEWEST_SCHEMA:
            self._report.problems.append(
                f"{path} is of a newer OpenClaw than 2026.9.6. Check a few of its sessions."
            )
        self._report.problems += [
            f"{key} has {count} message(s) that OpenClaw has not taken up. Send them again."
            for key, count in tables.waiting_messages().items()
        ]

    def _copy_folder(self, source: Path) -> Iterator[Progress]:
        def with_our_paths(opening: bytes) -> bytes:
            # A header names its parent, and a trajectory's pointer its trace, by whole paths.
            end = len(opening) if opening.startswith(b"{\n") else opening.find(b"\n")
            return repointed(opening[:end], str(self._folder), _PATHS_IN_A_HEADER) + opening[end:]

        names = self._copier.names(source)
        for done, name in enumerate(names, 1):
            if name == "skills-prompts":
                self._copier.tree(source / name, self._folder / name)
            elif name in self._retired or name in self._in_databases:
                pass
            elif read_name(name).kind != "other":
                self._copier.file(source / name, self._folder / name, with_our_paths)
            elif archive := _PACKED_ARCHIVE.fullmatch(name):
                self._unpack(source / name, self._folder / archive[1])
            yield Progress(f"files of agent {self._agent_id}", done, len(names))

    def _unpack(self, source: Path, target: Path) -> None:
        if target.exists():
            return  # The database had it too.
        try:
            data = source.read_bytes()
            data = unpacked(data) if source.suffix == ".zst" else data
        except UNREADABLE as error:
            self._copier.skipped[f"{source}: {error}"] = None
        else:
            self._copier.write(target, data, read_name(target.name).archived_at)

    def _read_store(self, path: Path) -> Mapping[str, bytes]:
        try:
            found = self._disk.read(str(path), "read-link")
        except OSError as error:
            self._report.lost.append(f"The sessions in {path}: {error.strerror}.")
            return {}
        try:
            return parse_store(found[0], str(path)) if found else {}
        except CorruptStoreError as error:
            self._report.lost.append(f"{error} Only its whole rows were taken.")
            return whole_rows(found[0] if found else b"")

    def _is_here(self, key: str, row: Row) -> bool:
        """Whether an earlier import brought this session. It is counted if so."""
        is_known = row.session_id in self._ids_here if row.session_id else key in self._keys_here
        is_here = is_known or transcript_name(key, row) in self._retired
        self._report.already_here += is_here
        return is_here

    def _free_key(self, key: str) -> str:
        free = key
        while free in self._keys_here or free in self.rows:
            free = f"agent:{self._agent_id}:imported:{name_of(free)}"
        if free != key:
            self._report.notes.append(f"{key} is another conversation here, so it came as {free}.")
        return free
