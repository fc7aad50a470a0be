"""Reading a session's history backwards, for a caller who is shown only some of it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnkeeper.access.token_filter import View
from turnkeeper.runtime.handles.session import Session
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History

_MAX_PAGE = 200


async def newest_first(session: Session, first_page: int = 20) -> AsyncGenerator[Entry]:
    """The entries of `Session.history`, read a page at a time as they are wanted."""
    seen: set[str] = set()  # A message that is stored meanwhile shifts the later pages.
    size, offset, has_more = first_page, 0, True
    while has_more:
        page = await session.history(size, offset or None)
        for entry in reversed(page.entries):
            if entry.id not in seen:
                seen.add(entry.id)
                yield entry
        offset, has_more = offset + len(page.entries), page.has_more and bool(page.entries)
        size = min(2 * size, _MAX_PAGE)


async def visible_page(session: Session, view: View, limit: int, offset: int) -> History:
    """A page of the history, where `limit`, `offset` and the total count what `view` shows."""
    page: list[Entry] = []
    count = 0
    async with aclosing(newest_first(session, limit + 2)) as entries:
        async for entry in entries:
            if view.shows(entry) and (count := count + 1) > offset:
                if len(page) == limit:
                    return History(page[::-1], has_more=True, total=None)
                page.append(entry)
    return History(page[::-1], has_more=False, total=count)
