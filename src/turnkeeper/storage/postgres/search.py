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
set_config('plan_cache_mode', 'force_custom_plan', true), set_config('jit', 'off', true)"""


class DatabaseSearchIndex(SearchIndex):
    """Make it in a transaction. If it `writes`, no other node indexes until the commit."""

    _disk: ChunkReader
    newest_with_words = """SELECT p.id, p.session FROM search_passages AS p
    WHERE string_to_array(btrim(words), ' ') @> string_to_array(?, ' ') AND p.id < ? {}
    ORDER BY p.id DESC"""

    def __init__(self, sql: Sql, reader: ChunkReader, layout: Layout, *, writes: bool) -> None:
        super().__init__(sql, reader, layout)
        sql.execute(_SETTINGS)
        if writes:
            sql.execute("SELECT pg_advisory_xact_lock(?)", (INDEXING,))

    def as_parameter(self, words: Sequence[str]) -> str:
        return " ".join(words)

    def _prefetch(self, paths: Sequence[str], *, with_text: bool) -> None:
        names = defaultdict[str, list[str]](list)
        for folder, name in map(os.path.split, paths):
            names[folder].append(name)
        for folder, some in names.items():
            self._disk.read_ahead(folder, some, OPENING_BYTES if with_text else 0)
