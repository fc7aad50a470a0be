"""Where in a database the tables are, and bringing them up to date with the list of migrations.

- Statements name tables without a schema. `Database` sets the search path to the one schema.
- Tables stay where they are. Version 1 made them on the role's search path, usually in `public`.
- Every logged table has a primary key, or a publication would refuse its updates and deletions.
"""

import re
from functools import cache

from psycopg.sql import Identifier, Literal

from turnkeeper.errors import ConfigError, StateDirInUseError, StorageError
from turnkeeper.storage.postgres import row_table
from turnkeeper.storage.postgres.connection import Connection
from turnkeeper.storage.sql import migrations
from turnkeeper.storage.sql.connection import Sql

MIGRATING, LABELLING, VACUUMING, INDEXING, CATALOGUING = (
    0x7475726E6B00 + number for number in range(5)
)
"""Advisory locks."""
DEFAULT_SCHEMA = "turnkeeper"

_LONGEST_NAME_BYTES = 63
# Another client of a pooler may have left its own search path in the session.
_BEGIN_ON_THE_ROLES_PATH = "BEGIN; SET LOCAL search_path TO DEFAULT"
_PLACES = """SELECT nspname::text, nspname = ANY(current_schemas(false)) FROM pg_catalog.pg_class
JOIN pg_catalog.pg_namespace AS place ON place.oid = relnamespace
WHERE relname = 'turnkeeper_versions' AND has_schema_privilege(place.oid, 'USAGE')
ORDER BY array_position(current_schemas(false), nspname)"""
_ROOM = f"""SELECT current_schema()::text, has_database_privilege(current_database(), 'CREATE')
OR EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = '{DEFAULT_SCHEMA}')"""
_HAS_TABLE = """SELECT EXISTS (SELECT FROM pg_catalog.pg_tables
    WHERE schemaname = nspname AND tablename = 'turnkeeper_versions'),
has_schema_privilege(oid, 'USAGE') FROM pg_catalog.pg_namespace WHERE nspname = ?"""
# Every table and view has a type of its name, and a table cannot take the name of any type.
_TAKEN = """SELECT typname::text FROM pg_catalog.pg_type
JOIN pg_catalog.pg_namespace AS place ON place.oid = typnamespace
WHERE nspname = ? AND typname = ANY(?) ORDER BY 1"""
_SEQUENCES = """SELECT table_name::text, column_name::text, name FROM (
    SELECT table_name, column_name,
        pg_catalog.pg_get_serial_sequence(format('%I.%I', table_schema, table_name), column_name)
    FROM information_schema.columns
    WHERE table_schema = current_schema() AND is_identity = 'YES' AND table_name = ANY(?) OFFSET 0
) AS found (table_name, column_name, name) WHERE has_sequence_privilege(name, 'UPDATE')"""


@cache
def identifier(name: str) -> str:
    """`name` as SQL, whatever is in it."""
    return Identifier(name).as_string()


@cache
def literal(text: str) -> str:
    """`text` as SQL, for a statement that cannot have parameters."""
    return Literal(text).as_string()


def lock_of_node(node_id: str) -> str:
    """SQL for the advisory lock that a node's direct connection holds, from SQL for its id."""
    return f"hashtextextended({node_id}, 0)"


def checked_schema(name: str) -> str:
    """`name`. Raises `ConfigError` if PostgreSQL would refuse it, or silently shorten it."""
    is_reserved = name.startswith("pg_") or name in ("information_schema", "$user")
    if is_reserved or not name.isprintable() or len(name.encode()) > _LONGEST_NAME_BYTES:
        raise ConfigError(
            f"storage.schema must be a name of at most {_LONGEST_NAME_BYTES} bytes, "
            "and not one of PostgreSQL's own."
        )
    return name


def schemas_with_tables(sql: Sql) -> dict[str, bool]:
    """Where the role can use tables of Turnkeeper's, and whether that is on the search path."""
    return dict(sql.execute(_PLACES).fetchall())


def find_schema(sql: Connection) -> str:
    """The schema that has the tables or is to get them, when the config names none.

    Raises `ConfigError` if two may be meant.
    """
    sql.execute(_BEGIN_ON_THE_ROLES_PATH)
    places = schemas_with_tables(sql)
    first_on_path, can_have_own = sql.execute(_ROOM).fetchone()
    sql.execute("COMMIT")
    on_path = [name for name, is_on_path in places.items() if is_on_path]
    if sql.has_own_search_path and first_on_path:
        return on_path[0] if on_path else str(first_on_path)
    found = {*on_path, *places.keys() & {DEFAULT_SCHEMA}}
    if len(found) > 1:
        raise ConfigError(
            f"The schemas {' and '.join(sorted(found))} each have tables of Turnkeeper's. "
            "Name the one to use in storage.schema."
        )
    if found:
        return found.pop()
    return DEFAULT_SCHEMA if can_have_own or not first_on_path else str(first_on_path)


def stored_version(schema: str, sql: Sql) -> int | None:
    """The version of the tables: 0 if there are none, and `None` if there is no such schema.

    Raises `StorageError` if the role may not use the schema, or the tables are too new for us.
    """
    if not (found := sql.execute(_HAS_TABLE, (schema,)).fetchone()):
        return None
    has_table, may_use = found
    if not may_use:
        raise StorageError(
            f"The schema {schema} is closed to this role. Grant it, or name another in "
            "storage.schema."
        )
    count = "SELECT count(*) FROM turnkeeper_versions"
    version = int(sql.execute(count).fetchone()[0]) if has_table else 0
    if version > migrations.VERSION:
        raise StorageError("The database was written by a newer Turnkeeper. Upgrade this one.")
    return version


def require_utf8(sql: Sql) -> None:
    """Raises `StorageError` if the database cannot hold every key."""
    if sql.execute("SHOW server_encoding").fetchone()[0] != "UTF8":
        raise StorageError("The database must be created with ENCODING 'UTF8'.")


def require_free_names(schema: str, version: int, sql: Sql) -> None:
    """Raises `ConfigError` if an application has used a name that a migration is about to need."""
    existing = own_tables(version) if version else []
    new = sorted({*own_tables()} - {*existing})
    if not (taken := [name for (name,) in sql.execute(_TAKEN, (schema, new)).fetchall()]):
        return
    problem = (
        f"The schema {schema} already has tables that are not Turnkeeper's, but have their names: "
        f"{', '.join(taken)}."
    )
    if not existing:
        raise ConfigError(f"{problem} Name another schema in storage.schema.")
    target = DEFAULT_SCHEMA if schema != DEFAULT_SCHEMA else f"{DEFAULT_SCHEMA}_tables"
    moves = [f"ALTER TABLE {identifier(schema)}.{name} SET SCHEMA {target};" for name in existing]
    raise ConfigError(
        f"{problem} Nothing was changed. With all nodes stopped, move Turnkeeper's tables with "
        f"these statements, and then set storage.schema to {target}.\n"
        + "\n".join(["BEGIN;", f"CREATE SCHEMA IF NOT EXISTS {target};", *moves, "COMMIT;"])
    )


def is_outdated(schema: str, sql: Sql) -> bool:
    """Whether there are tables, and `migrate` has to bring them to a newer version."""
    return 0 < (stored_version(schema, sql) or 0) < migrations.VERSION


def migrate(schema: str, sql: Sql) -> None:
    """Call it in a transaction. Nodes that start together take turns, and the first migrates.

    Raises `StateDirInUseError`, and changes nothing, while a node of an older version is alive.
    """
    require_utf8(sql)
    sql.execute("SELECT pg_advisory_xact_lock(?)", (MIGRATING,))
    if (version := stored_version(schema, sql)) is None:
        sql.execute(f"CREATE SCHEMA {identifier(schema)}")
        version = 0
    if version == migrations.VERSION:
        return
    require_free_names(schema, version, sql)
    if version:
        _refuse_beside_older_nodes(sql, version)
    else:
        sql.execute("CREATE TABLE turnkeeper_versions (version INTEGER PRIMARY KEY)")
    migrations.apply(sql, "postgres", version)
    if version == 1:
        row_table.upgrade(sql)
    for number in range(version + 1, migrations.VERSION + 1):
        sql.execute("INSERT INTO turnkeeper_versions VALUES (?)", (number,))


def advance_sequences(sql: Sql) -> None:
    """Move each sequence past its table's last key. Logical replication copies no sequence."""
    sql.execute("SELECT pg_advisory_xact_lock(?)", (MIGRATING,))
    for table, column, sequence in sql.execute(_SEQUENCES, (own_tables(),)).fetchall():
        sql.execute(
            f"""SELECT setval(?::text, last) FROM (SELECT max({column}) FROM {table}) AS keys (last)
            WHERE last > coalesce(pg_sequence_last_value(?::text), 0)""",
            (sequence, sequence),
        )


def own_tables(version: int = migrations.VERSION) -> list[str]:
    """The names of all our tables at `version`. They may share a schema with an application's."""
    script = "".join(each.shared + each.postgres for each in migrations.MIGRATIONS[:version])
    changes = re.findall(r"^(CREATE|DROP) (?:UNLOGGED )?TABLE (\w+)", script, re.MULTILINE)
    exists = {"turnkeeper_versions": True} | {name: verb == "CREATE" for verb, name in changes}
    return sorted(filter(exists.get, exists))


def _refuse_beside_older_nodes(sql: Sql, version: int) -> None:
    sql.execute("LOCK TABLE nodes IN EXCLUSIVE MODE")  # No lease is renewed until the commit.
    (count,) = sql.execute("SELECT count(*) FROM nodes WHERE expires_at > now()").fetchone()
    if count:
        raise StateDirInUseError(
            f"The database is at version {version}, and {count} older Turnkeeper node(s) are using "
            "it. Stop all nodes first, and the next start migrates it. "
            "A node that was killed counts for a few seconds more."
        )
