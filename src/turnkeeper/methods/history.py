"""Reading a session's history backwards, for a caller who is shown only some of it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnkeeper.access.token_filter import View
from turnkeeper.runtime.handles.session import Session
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History
from turnkeeper.transcript.messages import Document, Image

_MAX_PAGE = 200


async def newest_first(
    session: Session, first_page: int = 20, *, attachments: bool = True
) -> AsyncGenerator[Entry]:
    """The entries of `Session.history`, read as they are wanted, and so are their attachments."""
    seen: set[str] = set()  # A message that is stored meanwhile shifts the later pages.
    size, offset, has_more = first_page, 0, True
    while has_more:
        page = await session.history(size, offset or None, attachments=False)
        for entry in reversed(page.entries):
            if entry.id not in seen:
                seen.add(entry.id)
                lacks_bytes = attachments and _has_omissions(entry)
                yield (await session.entry(entry.id) or entry) if lacks_bytes else entry
        offset, has_more = offset + len(page.entries), page.has_more and bool(page.entries)
        size = min(2 * size, _MAX_PAGE)


async def visible_page(session: Session, view: View, limit: int, offset: int) -> History:
    """A page of the history, where `limit`, `offset` and the total count what `view` shows."""
    page: list[Entry] = []
    count = 0
    async with aclosing(newest_first(session, limit + 2, attachments=False)) as entries:
        async for entry in entries:
            if view.shows(entry) and (count := count + 1) > offset:
                if len(page) == limit:
                    return History(page[::-1], has_more=True, total=None)
                page.append(entry)
    return History(page[::-1], has_more=False, total=count)


def _has_omissions(entry: Entry) -> bool:
    blocks = entry.message.blocks if entry.message else ()
    return any(isinstance(block, Image | Document) and not block.data for block in blocks)
