"""A state directory as it was at one moment, read beside a running gateway. All of this blocks.

The gateway is never asked to wait. What comes out is a state that a power cut could have left, so
the usual recovery makes it whole.

- The moment is that of one read transaction on the journal. Each `sessions.json` is opened before
  it, and must still be in place after it. So the journal has every patch that those files lack.
- Transcripts are read later. They only grow, so each has all that it had at the moment. One that
  has since been archived is read from its archive, under its old name.
- What a transcript has gained is kept only up to the first line that the journal could not explain:
  one of a run that was still waiting or had not yet come, or the mark of a later rotation.
"""

import os
import re
import shutil
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.runs.record import RunRecord
from turnkeeper.storage.files import journal
from turnkeeper.storage.files.lifecycle import read_files
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.layout import Layout, transcript_name
from turnkeeper.storage.format.lines import RETIRED
from turnkeeper.storage.format.patches import session_row
from turnkeeper.storage.sql import inbox
from turnkeeper.transcript.parse import parse_entry

_JOURNAL = "turnkeeper/journal.sqlite"
_NOT_COPIED = (
    *(f"{_JOURNAL}{suffix}" for suffix in ("", "-wal", "-shm")),
    *(f"turnkeeper/{name}" for name in ("recall", "locks", "runtime.lock")),
    *(f"turnkeeper/{name}" for name in ("gateway.json", "gateway.log*")),
    *(f"agents/*/sessions/{name}" for name in ("sessions.json", "*.lock", "*.tmp", "*.partial")),
)
"""Caches, locks, logs and drafts; and the journal and the stores, which are copied apart."""
_MAY_BE_LINKED = re.compile(
    r"agents(/[^/]+(/sessions)?)?|turnkeeper|workspace(-[^/]+)?|[^/]+\.json5?|\.env"
)
"""The links that are followed, because the gateway follows them."""


class MovedOnError(Exception):
    """The directory changed in a way that this snapshot cannot follow. Take another."""


class Source(NamedTuple):
    """The first `size` bytes of `file` belong in the snapshot."""

    file: BinaryIO
    size: int


class Snapshot:
    """Takes the moment as it is made. `scratch` is an empty folder, for a copy of the journal.

    Raises `MovedOnError`, then or in `open`.
    """

    def __init__(self, config: Config, disk: Disk, scratch: Path) -> None:
        self._root, self._disk, self._scratch = config.state_dir, disk, scratch
        self.left_out: list[str] = []
        """Links, and whatever else is not a plain file."""
        self._sizes_before = dict(self._walk())
        self._fixed = self._fix_journal_and_stores()
        self._keys, self.sessions = trio.run(_current_transcripts, config, disk, scratch)
        self._waiting, self._last_run = journal.read(disk, Layout(scratch), _waiting_runs)
        self.left_out.clear()
        seen = {*self._sizes_before, *dict(self._walk())}
        self.names = sorted({*map(self._name_at_the_moment, seen), *self._fixed})
        """Of every file, relative to the state directory."""

    def open(self, name: str) -> Source | None:
        """One of `names`, for the caller to close; or `None` if it is gone and not needed."""
        if name in self._fixed:
            path = self._scratch / name
            return Source(path.open("rb"), path.stat().st_size)
        file = self._open_where_it_is(name)
        if file is None:
            if name in self._keys:  # The session was erased.
                raise MovedOnError
            return None
        size, sure = os.fstat(file.fileno()).st_size, self._sizes_before.get(name, 0)
        if name in self._keys and size > sure:
            size = self._explained_size(file, self._keys[name], sure, size)
        return Source(file, size)

    def _walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        """Each file's name and size."""
        try:
            entries = list(os.scandir(self._root / folder))
        except FileNotFoundError:
            return
        for entry in entries:
            name = folder + entry.name
            if any(fnmatchcase(name, pattern) for pattern in _NOT_COPIED):
                continue
            with suppress(FileNotFoundError):
                found = entry.stat(follow_symlinks=bool(_MAY_BE_LINKED.fullmatch(name)))
                if stat.S_ISDIR(found.st_mode):
                    yield from self._walk(f"{name}/")
                elif stat.S_ISREG(found.st_mode):
                    yield name, found.st_size
                else:
                    self.left_out.append(name)

    def _fix_journal_and_stores(self) -> set[str]:
        """Copy them to the scratch folder, and return their names."""
        with ExitStack() as opened:
            stores = {path: opened.enter_context(path.open("rb")) for path in self._stores()}
            database = None
            if (path := self._root / _JOURNAL).exists():
                database = opened.enter_context(
                    closing(self._disk.connect(str(path), read_only=True))
                )
                database.execute("BEGIN")
                database.execute("SELECT count(*) FROM sqlite_master").fetchall()  # The moment.
            if self._stores() != {*stores} or not all(
                os.path.samestat(path.stat(), os.fstat(file.fileno()))
                for path, file in stores.items()
            ):
                raise MovedOnError
            names = {str(path.relative_to(self._root)): file for path, file in stores.items()}
            if database:
                with closing(sqlite3.connect(self._new_file(_JOURNAL))) as copy:
                    database.backup(copy)
                database.rollback()
            for name, file in names.items():
                with self._new_file(name).open("wb") as store:
                    shutil.copyfileobj(file, store)
        return {*names, *([_JOURNAL] if database else ())}

    def _stores(self) -> set[Path]:
        layout = Layout(self._root)
        paths = (Path(layout.store(agent_id)) for agent_id in self._disk.names(layout.agents))
        return {path for path in paths if path.is_file()}

    def _new_file(self, name: str) -> Path:
        (path := self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _name_at_the_moment(self, name: str) -> str:
        """An archive was still a transcript then, if a row names that transcript."""
        kind, transcript, _ = read_name(name)
        is_new = kind in ("reset", "deleted") and name not in self._sizes_before
        return transcript if is_new and transcript in self._keys else name

    def _open_where_it_is(self, name: str) -> BinaryIO | None:
        with suppress(FileNotFoundError):
            return (self._root / name).open("rb")
        path = self._root / name
        if read_name(path.name).kind != "transcript":
            return None
        for other in reversed(self._disk.names(str(path.parent))):
            if other.startswith((f"{path.name}.reset.", f"{path.name}.deleted.")):
                with suppress(FileNotFoundError):
                    return path.with_name(other).open("rb")
        return None

    def _explained_size(self, file: BinaryIO, key: str, sure: int, size: int) -> int:
        """How much of a transcript to keep. Its first `sure` bytes are older than the moment."""
        statement = "SELECT record FROM runs WHERE number > ? AND session_key = ?"
        found = journal.read(
            self._disk,
            Layout(self._root),
            lambda sql: sql.execute(statement, (self._last_run, key)).fetchall(),
        )
        later = [msgspec.json.decode(record, type=RunRecord) for (record,) in found]
        runs = [*self._waiting.get(key, ()), *later]
        # A new file opens with copies of old entries, whose run ids may since have been used again.
        run_ids = {run.run_id for run in runs} if sure else set()
        entry_ids = {run.entry_id for run in runs}
        end = file.seek(sure)
        while end < size and (line := file.readline(size - end)):
            entry = parse_entry(line)
            if entry and (
                entry.id in entry_ids or entry.run_id in run_ids or entry.custom_type == RETIRED
            ):
                break
            end += len(line)
        file.seek(0)
        return end


async def _current_transcripts(
    config: Config, disk: Disk, scratch: Path
) -> tuple[dict[str, str], int]:
    """The session key of each transcript that a row names, and the number of sessions."""
    keys, layout = {}, Layout(Path())
    async with read_files(replace(config, state_dir=scratch), Clock(), disk) as storage:
        for agent_id, store in storage.stores.items():
            folder = layout.sessions(agent_id).removeprefix("./")
            for key, data in store.table.rows.items():
                if row := session_row(data):
                    keys[f"{folder}/{transcript_name(key, row)}"] = key
        return keys, sum(len(store.table.rows) for store in storage.stores.values())


def _waiting_runs(sql: sqlite3.Connection) -> tuple[dict[str, list[RunRecord]], int]:
    """Each session's runs behind the one that has its turn, and the number of the newest run."""
    waiting: dict[str, list[RunRecord]] = {}
    for run in inbox.unfinished(sql):
        if run.session_key in waiting:
            waiting[run.session_key].append(run)
        elif not run.outcome:
            waiting[run.session_key] = []
    return waiting, sql.execute("SELECT coalesce(max(number), 0) FROM runs").fetchone()[0]
