"""The methods of `Transcripts` that only read. Every backend inherits them."""

from collections.abc import Sequence
from functools import partial

from turnkeeper.disk import FileReader
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.history import entries_after
from turnkeeper.storage.format.index import TranscriptIndex
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.reader import Enough, read_header, read_newest, read_tail_of
from turnkeeper.transcript.entries import Entry, Header
from turnkeeper.transcript.history import History
from turnkeeper.transcript.tree import Branch


class TranscriptReaders:
    def __init__(self, layout: Layout, reader: FileReader) -> None:
        self.layout, self._reader = layout, reader
        self._index = TranscriptIndex(reader)

    async def tail(
        self,
        key: str,
        row: Row,
        enough: Enough,
        leaf_id: str | None = None,
        *,
        attachments: bool = True,
    ) -> Branch:
        path = self.layout.transcript(key, row)
        return await self._reader.run(
            partial(read_tail_of, self._reader, path, enough, leaf_id, attachments)
        )

    async def history(
        self, key: str, row: Row, limit: int, offset: int | None = None, *, attachments: bool = True
    ) -> History:
        path = self.layout.transcript(key, row)
        if offset is not None:
            return await self._index.page(path, limit, offset, attachments)
        return await self._reader.run(partial(read_newest, self._reader, path, limit, attachments))

    async def entries_after(
        self, key: str, row: Row, entry_id: str, *, attachments: bool = True
    ) -> Sequence[Entry]:
        return await self._reader.run(
            partial(entries_after, self._reader, self.layout, key, row, entry_id, attachments)
        )

    async def header(self, key: str, row: Row) -> Header | None:
        path = self.layout.transcript(key, row)
        return await self._reader.run(partial(read_header, self._reader, path))
