"""The tables that every backend has. Each module that is named here owns its own."""

import sqlite3
from contextlib import closing
from functools import cache

from turnkeeper.storage.sql import cron, deliveries, inbox, tokens

TABLES = (inbox.TABLES, cron.TABLES, deliveries.TABLES, tokens.TABLES)


@cache
def columns_by_table() -> dict[str, dict[str, str]]:
    """Each column's type as it is declared, for code that treats all the tables alike."""
    statement = """SELECT t.name, c.name, c.type
    FROM sqlite_master AS t, pragma_table_info(t.name) AS c
    WHERE t.type = 'table' ORDER BY t.rowid, c.cid"""
    tables: dict[str, dict[str, str]] = {}
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("".join(TABLES))
        for table, column, declared in database.execute(statement):
            tables.setdefault(table, {})[column] = declared
    return tables
