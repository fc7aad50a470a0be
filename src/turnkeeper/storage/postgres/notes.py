"""Memory notes, as the lines that were added to each."""

from collections.abc import Mapping
from functools import partial

from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.workspace import note_line

WORKSPACE = "workspace:"
"""With an agent's id, the folder of its workspace's notes. Any other is as in a state directory."""


class DatabaseNotes:
    """See `Notes`."""

    def __init__(self, folder: str, database: Database) -> None:
        self._folder, self._database = folder, database

    async def append(self, name: str, text: str) -> None:
        line = note_line(name, text)
        await self._database.transact(partial(add_note, self._folder, name, line))

    async def read(self) -> Mapping[str, str]:
        notes = await self._database.run(partial(read_notes, self._folder))
        return {name: data.decode("utf-8-sig", "replace") for name, data in notes.items()}


def add_note(folder: str, name: str, data: bytes, sql: Sql) -> None:
    sql.execute("INSERT INTO notes (folder, name, text) VALUES (?, ?, ?)", (folder, name, data))


def read_notes(folder: str, sql: Sql, only: str | None = None) -> dict[str, bytes]:
    """What their files would hold."""
    statement = """SELECT name, text FROM notes WHERE folder = ? AND name = coalesce(?, name)
    ORDER BY name COLLATE "C", number"""
    notes: dict[str, bytes] = {}
    for name, text in sql.execute(statement, (folder, only)).fetchall():
        so_far = notes.get(name, b"")
        notes[name] = so_far + (b"\n" if so_far[-1:] not in (b"", b"\n") else b"") + text
    return notes
