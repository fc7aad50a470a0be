"""Memory notes, as the lines that were added to each."""

from collections import defaultdict
from collections.abc import Mapping

from turnkeeper.storage.files.notes import note_line
from turnkeeper.storage.postgres.database import Database


class DatabaseNotes:
    """See `Notes`. `folder` is `workspace:<agent>`, or the name of a private folder of notes."""

    def __init__(self, folder: str, database: Database) -> None:
        self._folder, self._database = folder, database

    async def append(self, name: str, text: str) -> None:
        statement = "INSERT INTO notes (folder, name, text) VALUES (?, ?, ?)"
        values = (self._folder, name, note_line(name, text))
        await self._database.run(lambda sql: sql.execute(statement, values))

    async def read(self) -> Mapping[str, str]:
        statement = "SELECT name, text FROM notes WHERE folder = ? ORDER BY name, number"
        found = await self._database.run(
            lambda sql: sql.execute(statement, (self._folder,)).fetchall()
        )
        notes = defaultdict[str, str](str)
        for name, text in found:
            notes[name] += text.decode("utf-8-sig", "replace").removesuffix("\n") + "\n"
        return dict(notes)
