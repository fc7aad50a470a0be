"""The recall index, in the database."""

from collections.abc import Sequence

from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files.layout import Layout
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.reader import PieceReader
from turnkeeper.transcript.recall import Hit


class DatabaseRecall:
    def __init__(self, layout: Layout, reader: PieceReader, database: Database) -> None:
        pass

    async def search(
        self, key: str, row: Row, query: str, around: str | None = None
    ) -> Sequence[Hit]:
        raise NotImplementedError

    async def update(self, key: str, row: Row) -> None:
        pass

    async def forget(self, key: str) -> None:
        pass
