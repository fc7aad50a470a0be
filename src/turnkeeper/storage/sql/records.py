"""What the shared tables hold about a session, whichever tables there are."""

from collections.abc import Collection
from typing import Any

import msgspec

from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.migrations import columns_by_table, tables_with


def keys_starting(prefixes: Collection[str], sql: Sql) -> set[str]:
    """The session keys, in any table, that start with one of `prefixes`."""
    test = " OR ".join(f"substr(session_key, 1, {len(prefix)}) = ?" for prefix in prefixes)
    selects = (
        f"SELECT DISTINCT session_key FROM {t} WHERE {test}" for t in tables_with("session_key")
    )
    return {key for select in selects for (key,) in sql.execute(select, [*prefixes]).fetchall()}


def records_of(key: str, sql: Sql) -> dict[str, list[dict[str, Any]]]:
    """The session's rows by table, each by column. Columns of bytes hold JSON, which is decoded."""
    records = {}
    for table in tables_with("session_key"):
        columns = columns_by_table()[table]
        statement = f"SELECT {', '.join(columns)} FROM {table} WHERE session_key = ? ORDER BY 1"
        records[table] = [
            dict(zip(columns, map(_decoded, row), strict=True))
            for row in sql.execute(statement, (key,)).fetchall()
        ]
    return records


def _decoded(value: object) -> object:
    return msgspec.json.decode(value) if isinstance(value, bytes) else value
