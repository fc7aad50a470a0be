"""The methods of `Transcripts` that only read, and `Pasts`. Every backend inherits them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import trio

from turnkeeper.disk import FileReader
from turnkeeper.sessions.inventory import Inventory, StoredFile
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.erasure import find_traces
from turnkeeper.storage.format.history import entries_after
from turnkeeper.storage.format.index import TranscriptIndex
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.lineage import unarchived_name
from turnkeeper.storage.format.past import find_in_pasts, find_past, list_pasts, no_such_past
from turnkeeper.storage.format.reader import (
    Enough,
    read_header,
    read_lines,
    read_newest,
    read_tail_of,
)
from turnkeeper.transcript.entries import Entry, Header
from turnkeeper.transcript.history import History, Location, Past
from turnkeeper.transcript.tree import Branch

T = TypeVar("T")

READS_AT_ONCE = 4
"""The disk's other threads stay free for commits, however many reads are waiting."""


class TranscriptReaders:
    def __init__(self, layout: Layout, reader: FileReader) -> None:
        self.layout, self._reader = layout, reader
        self._index = TranscriptIndex(reader)
        self._threads = trio.CapacityLimiter(READS_AT_ONCE)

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
        return await self._read_off_loop(
            partial(read_tail_of, self._reader, path, enough, leaf_id, attachments)
        )

    async def history(
        self, key: str, row: Row, limit: int, offset: int | None = None, *, attachments: bool = True
    ) -> History:
        path = self.layout.transcript(key, row)
        if offset is not None:
            async with self._threads:
                return await self._index.page(path, limit, offset, attachments)
        return await self._read_off_loop(
            partial(read_newest, self._reader, path, limit, attachments)
        )

    async def entries_after(
        self, key: str, row: Row, entry_id: str, *, attachments: bool = True
    ) -> Sequence[Entry]:
        return await self._read_off_loop(
            partial(entries_after, self._reader, self.layout, key, row, entry_id, attachments)
        )

    async def header(self, key: str, row: Row) -> Header | None:
        path = self.layout.transcript(key, row)
        return await self._read_off_loop(partial(read_header, self._reader, path))

    async def files_of(self, key: str, row: Row | None, inventory: Inventory) -> list[StoredFile]:
        find = partial(find_traces, self._reader, self.layout, key, row, inventory, (), None)
        traces, _ = await self._read_off_loop(find)
        own = (file for file in inventory.files if file.transcript in traces.transcripts)
        return sorted((f for f in own if f.kind != "sidecar"), key=lambda f: (f.since, f.name))

    async def lines_of(self, agent_id: str, name: str, offset: int) -> tuple[list[bytes], int]:
        path = f"{self.layout.sessions(agent_id)}/{name}"
        return await self._read_off_loop(partial(read_lines, self._reader, path, offset))

    async def _read_off_loop(self, job: Callable[[], T]) -> T:
        async with self._threads:
            return await self._reader.run(job)

    async def pasts(self, key: str, row: Row) -> Sequence[Past]:
        return await self._reader.run(partial(list_pasts, self._reader, self.layout, key, row))

    async def past_history(
        self, key: str, row: Row, past_id: str, limit: int, offset: int, *, attachments: bool = True
    ) -> History:
        path, leaf_id = await self._find_past(key, row, past_id)
        page = await self._index.page(path, limit, offset, attachments, leaf_id)
        if not page.total:
            raise no_such_past(key, past_id)
        return page

    async def past_tail(
        self, key: str, row: Row, past_id: str, enough: Enough, entry_id: str | None = None
    ) -> tuple[Branch, str]:
        path, leaf_id = await self._find_past(key, row, past_id)
        read = partial(read_tail_of, self._reader, path, enough, entry_id or leaf_id, not entry_id)
        branch = await self._reader.run(read)
        if not (branch.entries or entry_id):
            raise no_such_past(key, past_id)
        return branch, unarchived_name(path)

    async def locate(self, key: str, row: Row, message_id: str) -> Location | None:
        offset = await self._index.offset_of(self.layout.transcript(key, row), message_id)
        if offset is not None:
            return Location(None, offset)
        find = partial(find_in_pasts, self._reader, self.layout, key, row, message_id)
        return await self._reader.run(find)

    async def _find_past(self, key: str, row: Row, past_id: str) -> tuple[str, str]:
        find = partial(find_past, self._reader, self.layout, key, row, past_id)
        return await self._reader.run(find)
