"""The PostgreSQL backend's statements, rewritten for SQLite.

The rules change only syntax, and leave every condition as the backend wrote it. `server` supplies
the functions that SQLite lacks. If the backend gains syntax that SQLite refuses, add a rule here.
An array is passed as the JSON list of its items' numbers, and `item(number)` gives the item.
"""

import re
from functools import cache

from turnkeeper.storage.sql import migrations

_ITEMS = "SELECT item(value) FROM json_each(?)"
_RULES = (
    # Types and times. A time is a number of seconds.
    (r"::\w+(\[\])?", ""),
    (r"interval '([\d.]+) seconds?'", r"\1"),
    (r"interval '1 day'", "86400"),
    (r"\(date_part\('epoch', now\(\)\) \* 1000000\)", "CAST(now() * 1000000 AS INTEGER)"),
    (r"date_part\('epoch', (expires_at - now\(\))\)", r"\1"),
    # The catalogue. The tables are always there, and have no sequences or settings to adjust.
    (r"^SELECT EXISTS \(SELECT FROM pg_catalog.pg_tables.*", "SELECT 1, ? NOT NULL"),
    (r"^SELECT table_name.*", "SELECT ? WHERE false"),
    (r"^SELECT set_config\(name, wanted.*", "SELECT 1"),
    # Small differences
    (r"SHOW server_encoding", "SELECT 'UTF8'"),
    (r"SELECT FROM", "SELECT 1 FROM"),
    (r"position\(\? IN data\)", "instr(data, ?)"),
    (r"strpos", "instr"),
    (r' COLLATE "C"| FOR UPDATE( SKIP LOCKED)?', ""),
    (r"VALUES \(DEFAULT, \?, '\{\}'\)", "VALUES (NULL, ?, CAST('{}' AS BLOB))"),
    (
        r"INTO sessions VALUES",
        "INTO sessions (session_key, owner, epoch, runs_version, row_version,"
        " transcript_version, has_row) VALUES",
    ),
    (r"string_agg\((.*), '' ORDER BY start\)", r"join_bytes(start, \1)"),
    (r"string_agg", "group_concat"),
    # Lateral joins
    (
        r"LATERAL\s+\(SELECT \* FROM pieces (WHERE .*? LIMIT 1)\) AS last ON true",
        r"pieces AS last ON last.rowid = (SELECT rowid FROM pieces \1)",
    ),
    (r"LATERAL \(SELECT spots FROM (\w+) WHERE (.*?) OFFSET 0\)\s+AS found", r"\1 ON \2"),
    # Arrays
    (r"= ANY\(\?\)", f"IN ({_ITEMS})"),
    (r"unnest\(\?\) AS (\w+)", r"(SELECT item(value) AS \1 FROM json_each(?))"),
    (
        r"unnest\(\?, \?\) AS \w+ \((\w+), (\w+)\)",
        r"(SELECT item(a.value) AS \1, item(b.value) AS \2"
        " FROM json_each(?) AS a JOIN json_each(?) AS b USING (key))",
    ),
    (
        r"unnest\(\?, \?\)",
        "(SELECT item(a.value), item(b.value)"
        " FROM json_each(?) AS a JOIN json_each(?) AS b USING (key))",
    ),
    (
        r"unnest\(\?, \?, \?\)",
        "(SELECT item(a.value), item(b.value), item(c.value) FROM json_each(?) AS a"
        " JOIN json_each(?) AS b USING (key) JOIN json_each(?) AS c USING (key))",
    ),
    (r"string_to_array\(btrim\(words\), ' '\) @> string_to_array\(\?, ' '\)", "has_all(words, ?)"),
    # Statements that change several tables. `_CASCADES` does all but the first change.
    (r"^WITH gone AS \((DELETE .*?) RETURNING id\).*", r"\1"),
    (r"^WITH spare AS \((.*)\), gone AS .*", r"DELETE FROM sessions WHERE session_key IN (\1)"),
    # No transaction is ever left open, so there is none to end.
    (r"^SELECT pg_terminate_backend.*", "SELECT 1"),
)
_SCHEMA_RULES = (
    (r"SERIAL_KEY", "INTEGER PRIMARY KEY AUTOINCREMENT"),
    (r"DEFAULT (\w+\(\))", r"DEFAULT (\1)"),
    (r" WITH \(fillfactor = \d+\)|UNLOGGED ", ""),
    (r' COLLATE "C"', ""),
    (r"CREATE INDEX \w+ ON \w+ USING gin [^;]*;", ""),
    (r"ALTER TABLE \w+ (SET \(|ALTER COLUMN)[^;]*;", ""),
)
_CASCADES = """
CREATE TRIGGER forget_pieces AFTER DELETE ON transcripts BEGIN
    DELETE FROM pieces WHERE transcript = old.id;
    DELETE FROM transcript_links WHERE transcript = old.id;
END;
CREATE TRIGGER forget_recall AFTER DELETE ON recall BEGIN
    DELETE FROM recall_passages WHERE recall = old.id;
    DELETE FROM recall_words WHERE recall = old.id;
END;
CREATE TRIGGER forget_row AFTER DELETE ON sessions BEGIN
    DELETE FROM session_rows WHERE session_key = old.session_key AND data IS NULL;
END;
"""


@cache
def for_sqlite(statement: str) -> str:
    return _rewritten(statement, _RULES)


def schema() -> str:
    """The script that makes the tables of an up-to-date database."""
    versions = ", ".join(f"({number + 1})" for number in range(migrations.VERSION))
    tables = "".join(each.shared + each.postgres for each in migrations.MIGRATIONS)
    return f"""{_rewritten(tables, _SCHEMA_RULES)} {_CASCADES}
    CREATE TABLE turnkeeper_versions (version INTEGER PRIMARY KEY);
    INSERT INTO turnkeeper_versions VALUES {versions};"""


def _rewritten(sql: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        sql = re.sub(pattern, replacement, sql, flags=re.DOTALL)
    return sql
