"""The index of all sessions, in the database. Any node adds to it. All of this blocks."""

import os
from collections import defaultdict
from collections.abc import Sequence

from turnkeeper.storage.format.kinds import OPENING_BYTES
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.postgres.reader import ChunkReader
from turnkeeper.storage.postgres.schema import INDEXING
from turnkeeper.storage.search import SearchIndex
from turnkeeper.storage.sql.connection import Sql

# Cutting a slice into words takes a while. The best plan for a word depends on how common it is.
_SETTINGS = """SELECT set_config('idle_in_transaction_session_timeout', '20s', true),
set_config('plan_cache_mode', 'force_custom_plan', true), set_config('jit', 'off', true),
set_config('enable_seqscan', 'off', true)"""
_RECENT_PASSAGES = 10_000


class DatabaseSearchIndex(SearchIndex):
    """Make it in a transaction. If it `writes`, no other node indexes until the commit."""

    _disk: ChunkReader

    def __init__(self, sql: Sql, reader: ChunkReader, layout: Layout, *, writes: bool) -> None:
        super().__init__(sql, reader, layout)
        sql.execute(_SETTINGS)
        if writes:
            sql.execute("SELECT pg_advisory_xact_lock(?)", (INDEXING,))

    def newest_with_words(
        self,
        words: Sequence[str],
        before: int,
        conditions: str,
        parameters: Sequence[object],
        limit: int,
    ) -> list[tuple[int, int]]:
        """Common words fill a page from the newest passages, and the word index finds the others.

        The planner cannot choose between the two: it takes words to be independent, and would walk
        the whole table for two common ones that are never together. `+ 0` rules that walk out.
        """
        (last,) = self._sql.execute("SELECT coalesce(max(id), 0) FROM search_passages").fetchone()
        select = f"""SELECT p.id, p.session FROM search_passages AS p
        WHERE string_to_array(btrim(words), ' ') @> string_to_array(?, ' ')
        AND p.id + 0 < ? {conditions}"""
        given = (" ".join(words), before, *parameters)
        recent = f"{select} AND p.id > ? ORDER BY p.id DESC LIMIT ?"
        page = self._sql.execute(recent, (*given, last - _RECENT_PASSAGES, limit)).fetchall()
        if len(page) == limit:
            return page
        anywhere = f"{select} ORDER BY p.id + 0 DESC LIMIT ?"
        return self._sql.execute(anywhere, (*given, limit)).fetchall()

    def _prefetch(self, paths: Sequence[str], *, with_text: bool) -> None:
        names = defaultdict[str, list[str]](list)
        for folder, name in map(os.path.split, paths):
            names[folder].append(name)
        for folder, some in names.items():
            self._disk.read_ahead(folder, some, OPENING_BYTES if with_text else 0)
