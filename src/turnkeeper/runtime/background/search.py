"""Searching all sessions, and keeping their index up to date. The first search imports this.

- A turn tells the index nothing. Each search finds what has changed since the last: the sessions
  that storage says are `Unindexed`, and the files of the most recent ones.
- A search indexes a small change itself. A large one goes to the backlog, which one background task
  works through, and until then the results are partial.
- A hit is returned only once its session's files have been checked, so no text is found that an
  edit has withdrawn or that is gone.
- A file that another program changes, in a session that is not recent, is found by an audit of all
  sessions. A search starts one in the background if the last is old.
"""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice

import trio

from turnkeeper.errors import InvalidRequestError, StorageError, TurnkeeperError, UnavailableError
from turnkeeper.runtime.handles.info import Indexing, SearchResults, SessionHit
from turnkeeper.runtime.handles.validate import as_text
from turnkeeper.storage.format.lineage import FolderListing
from turnkeeper.storage.format.patches import session_row
from turnkeeper.storage.interface import RowsByKey, Storage
from turnkeeper.storage.passages import OutdatedError
from turnkeeper.storage.search import Due, Scope
from turnkeeper.tasks import Answer

logger = logging.getLogger(__name__)

MAX_HITS = 100
SLICE_SESSIONS = 256
RECENT_SESSIONS = 256
"""Of each agent. Every search checks their files."""
SMALL_CHANGE_SESSIONS = 1000
PATIENCE_SECONDS = 3
"""How long a search that does not wait spends on a small change."""
AUDIT_SECONDS = 300


class Searcher:
    def __init__(self, storage: Storage, nursery: trio.Nursery) -> None:
        self._storage, self._nursery = storage, nursery
        self._listing = FolderListing()
        self._unindexed = storage.unindexed()
        self._backlog: RowsByKey = {}
        self._built: Answer[None] | None = None
        """Set while the task that works through the backlog is running."""
        self._audit_at = trio.current_time() + AUDIT_SECONDS

    async def search(
        self,
        query: str,
        limit: int,
        agent_id: str | None,
        pattern: str | None,
        notes: bool,
        wait: bool,
    ) -> SearchResults:
        """See `Runtime.search`."""
        if not (isinstance(limit, int) and 1 <= limit <= MAX_HITS):
            raise InvalidRequestError(f"A search's limit is from 1 to {MAX_HITS}.")
        if self._nursery.cancel_scope.cancel_called:
            raise UnavailableError("The runtime has stopped.")
        query = as_text(query, "A query")
        agent_id = (
            as_text(agent_id, "An agent's id").lower().replace("\0", " ") if agent_id else None
        )
        scope = Scope(agent_id, with_notes=notes)
        search = partial(self._search, query, scope, pattern, limit, wait)
        with suppress(OutdatedError):
            return await search()
        try:
            return await search()  # The damaged index is gone.
        except OutdatedError as error:
            raise StorageError("The search index could not be built again.") from error

    async def _search(
        self, query: str, scope: Scope, pattern: str | None, limit: int, wait: bool
    ) -> SearchResults:
        await self._storage.refresh()
        self._listing.expire()
        deadline = (
            math.inf if wait or pattern is not None else trio.current_time() + PATIENCE_SECONDS
        )
        if pattern is not None:
            agent_ids, matching = await self._storage.row_counts(), self._storage.keys_matching
            own = await self._rows([key for it in agent_ids for key in await matching(it, pattern)])
            scope = scope._replace(keys=[*own])
            await self._update(own)
        else:
            await self._catch_up(deadline)
            if wait and self._built:
                await self._built.wait()
        if pattern is not None:
            return SearchResults(await self._checked_hits(query, scope, limit, deadline))
        # Asked first too, because the backlog may empty just after the index has answered.
        left = await self._unindexed.left(self._backlog)
        hits = await self._checked_hits(query, scope, limit, deadline)
        if not (left := left or len(self._backlog)):
            return SearchResults(hits)
        total = sum((await self._storage.row_counts()).values())
        return SearchResults(hits, Indexing(max(total - left, 0), total))

    async def _checked_hits(
        self, query: str, scope: Scope, limit: int, deadline: float
    ) -> list[SessionHit]:
        storage, checked, unfinished = self._storage, set[str](), set[str]()
        while True:
            found = await storage.use_search_index(
                lambda index: index.search(query, scope, limit), writes=False
            )
            unchecked = await self._rows(key for key, _ in found if key not in checked)
            checked.update(unchecked)
            has_changed = await self._update(unchecked, deadline)
            unfinished.update(unchecked)
            self._postpone(unchecked)
            if not has_changed:
                stored = await storage.read_rows([key for key, _ in found])
                return [
                    SessionHit(key, hit.message_id, hit.role, hit.text, hit.timestamp)
                    for key, hit in found
                    if key not in unfinished and key in stored
                ]

    async def _catch_up(self, deadline: float) -> None:
        """Index what has changed, or put it in the backlog."""
        changed = await self._unindexed.due(self._backlog, is_building=bool(self._built))
        if len(changed) > SMALL_CHANGE_SESSIONS:
            await self._update_slice(changed)  # So that a fault which stops the task is seen.
            self._postpone(changed)
            return
        recent = await self._unindexed.recent(RECENT_SESSIONS)
        unchanged = (key for key in recent if key not in changed and key not in self._backlog)
        # The least recent go first, so that the most recent get the highest places.
        due = {key: recent[key] for key in unchanged} | changed
        await self._update(due, deadline)
        self._postpone(due)
        if trio.current_time() >= self._audit_at and not self._built:
            self._audit_at = math.inf
            self._nursery.start_soon(self._audit)

    async def _update(self, rows: RowsByKey, deadline: float = math.inf) -> bool:
        """Index these sessions, and take each out of `rows` once it is up to date.

        One slice is done however late it is. Returns whether anything changed.
        """
        has_changed = False
        self._listing.expire()  # It may be older than these rows.
        while rows:
            has_changed |= await self._update_slice(rows)
            if trio.current_time() >= deadline:
                break
        return has_changed

    async def _update_slice(self, rows: RowsByKey, *, is_audit: bool = False) -> bool:
        await trio.lowlevel.checkpoint()
        sessions = [
            Due(key, data, seeks_archives=is_audit or not self._unindexed.has_indexed(key, data))
            for key, data in islice(rows.items(), SLICE_SESSIONS)
        ]
        count, has_changed = await self._storage.use_search_index(
            lambda index: index.update(sessions, self._listing), writes=True
        )
        stored, done = await self._unindexed.rows_now([due.key for due in sessions[:count]]), {}
        for key, data, _ in sessions[:count]:
            if _has_moved(data, now := stored[key]):
                rows[key] = now  # The file that was to be read may have been renamed meanwhile.
                self._listing.expire()
            else:
                done[key] = data
        await self._unindexed.note_indexed(done)
        for key, data in done.items():
            for waiting in (rows, self._backlog):
                if key in waiting and waiting[key] == data:
                    del waiting[key]
        return has_changed

    def _postpone(self, rows: RowsByKey) -> None:
        self._backlog |= rows
        if (self._backlog or self._unindexed.has_more) and not self._built:
            self._built = Answer()
            self._nursery.start_soon(self._build, self._built)

    async def _build(self, built: Answer[None]) -> None:
        try:
            await self._update(self._backlog)
            while self._unindexed.has_more:
                self._backlog.update(await self._unindexed.more())
                await self._update(self._backlog)
            built.give(None)
        except Exception as error:
            _report(error)
            built.fail(error)
        finally:
            built.fail(UnavailableError("The runtime stopped before the search index was built."))
            self._built, self._backlog = None, {}  # The next search finds again what is left.

    async def _audit(self) -> None:
        self._listing = FolderListing()  # It remembers which archives were missing.
        keys = list(self._unindexed.to_audit())
        try:
            for start in range(0, len(keys), SLICE_SESSIONS):
                rows = await self._rows(keys[start : start + SLICE_SESSIONS])
                while rows:
                    await self._update_slice(rows, is_audit=True)
        except Exception as error:
            _report(error)
        self._audit_at = trio.current_time() + AUDIT_SECONDS

    async def _rows(self, keys: Iterable[str]) -> RowsByKey:
        return await self._unindexed.rows_now([key for key in keys if _is_reachable(key)])


def _is_reachable(key: str) -> bool:
    """Old stores have keys, such as `global`, that name no agent. No session answers to them."""
    return key.startswith("agent:")


def _has_moved(before: bytes | None, now: bytes | None) -> bool:
    """Whether the session has gone on to another transcript, as after a reset."""
    if before == now or not ((old := session_row(before)) and (new := session_row(now))):
        return False
    return old.session_id != new.session_id


def _report(error: Exception) -> None:
    unexpected = not isinstance(error, TurnkeeperError | OutdatedError)
    logger.warning("Indexing stops until the next search. %s", error, exc_info=unexpected)
