"""A state directory as one side of a migration. All of this blocks."""

import glob
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnkeeper.admin.migration.parts import Part, Record
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import StorageError
from turnkeeper.storage.backups import UNFINISHED, replace_file
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.table import parse_store, store_chunks
from turnkeeper.storage.postgres.notes import WORKSPACE
from turnkeeper.storage.sql.migrations import columns_by_table

_CHUNK_BYTES = 1024 * 1024
_SESSIONS = ("agents/*/sessions", "turnkeeper/trash/*/agent/sessions")
_NOTES = ("turnkeeper/notes/*", "turnkeeper/trash/*/notes/*", "turnkeeper/trash/*/workspace/memory")


class FileSide:
    """See `Side`. Its stores must have every change that the journal holds."""

    def __init__(self, config: Config, disk: Disk, journal: sqlite3.Connection) -> None:
        self._config, self._disk, self._journal = config, disk, journal
        self._layout = Layout(config.state_dir)
        self._unsynced: set[str] = set()
        self.name = self._layout.state_dir
        self.left_behind: list[str] = []

    def parts(self) -> Iterator[Part]:
        for folder in self._folders(_SESSIONS):
            for name in self._disk.names(f"{self.name}/{folder}"):
                part = Part("file", folder, name)
                if read_name(name).kind != "other" and _is_plain(self._path(part)):
                    yield part
                elif name != "sessions.json":
                    self.left_behind.append(str(part))
        for folder in (*self._folders(_NOTES), *(WORKSPACE + name for name in self._config.agents)):
            for name in self._disk.names(self._folder(folder)):
                part = Part("note", folder, name.removesuffix(".md"))
                if name.endswith(".md") and _is_plain(self._path(part)):
                    yield part
        stores = [Part("rows", agent_id) for agent_id in self._disk.names(self._layout.agents)]
        for part in (*stores, *(Part("table", table) for table in columns_by_table())):
            if next(self.read(part), None):
                yield part

    def read(self, part: Part) -> Iterator[Record]:
        if part.kind == "table":
            columns = ", ".join(columns_by_table()[part.place])
            yield from self._journal.execute(f"SELECT {columns} FROM {part.place} ORDER BY rowid")
        elif part.kind == "rows":
            found = self._disk.read(path := self._path(part), "read-link")
            yield from parse_store(found[0], path).items() if found else ()
        elif stamp := self._disk.stamp(path := self._path(part)):
            with self._disk.opened(path, "read") as fd:
                for start in range(0, stamp.size or 1, _CHUNK_BYTES):
                    yield (
                        stamp.modified_ns // 1_000_000,
                        self._disk.read_at(fd, start, _CHUNK_BYTES),
                    )

    def write(self, part: Part, records: Iterable[Record]) -> None:
        if part.kind in ("rows", "table"):
            self.finish()
        if part.kind == "table":
            columns = columns_by_table()[part.place]
            marks = ", ".join("?" * len(columns))
            with self._journal as journal:
                insert = f"INSERT INTO {part.place} ({', '.join(columns)}) VALUES ({marks})"
                journal.executemany(insert, records)
            return
        disk, path = self._disk, self._path(part)
        disk.make_folder(folder := os.path.dirname(path))
        if part.kind == "rows":
            replace_file(disk, path, *store_chunks({row[0]: row[1] for row in records}))
            return
        disk.remove(draft := path + UNFINISHED)
        with disk.opened(draft, "create") as fd:
            for written_at, data in records:
                disk.write(fd, data)
                if written_at:  # Maintenance counts a file's age from this.
                    os.utime(fd, ns=(written_at * 1_000_000,) * 2)
            disk.sync(fd, draft)
        disk.rename(draft, path)
        self._unsynced.add(folder)

    def clear(self, table: str) -> None:
        with self._journal as journal:
            journal.execute(f"DELETE FROM {table}")

    def finish(self) -> None:
        while self._unsynced:
            self._disk.sync_folder(self._unsynced.pop())

    def _folders(self, patterns: Iterable[str]) -> list[str]:
        return [found for pattern in patterns for found in glob.glob(pattern, root_dir=self.name)]

    def _folder(self, place: str) -> str:
        if not place.startswith(WORKSPACE):
            return f"{self.name}/{place}"
        agent = self._config.agents.get(agent_id := place.removeprefix(WORKSPACE))
        return f"{agent.workspace if agent else f'{self.name}/workspace-{agent_id}'}/memory"

    def _path(self, part: Part) -> str:
        if "/" in part.name or ".." in (part.name, *part.place.split("/")):
            raise StorageError(f"{part} cannot be in a state directory.")
        if part.kind == "rows":
            return self._layout.store(part.place)
        return f"{self._folder(part.place)}/{part.name}{'.md' if part.kind == 'note' else ''}"


def _is_plain(path: str) -> bool:
    return Path(path).is_file() and not Path(path).is_symlink()
