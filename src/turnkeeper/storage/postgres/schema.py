"""Bringing a database up to date with the list of migrations."""

from turnkeeper.errors import StateDirInUseError, StorageError
from turnkeeper.storage.sql import migrations
from turnkeeper.storage.sql.connection import Sql

MIGRATING, DELIVERING, LABELLING, VACUUMING, INDEXING = range(0x7475726E6B00, 0x7475726E6B05)
"""Advisory locks."""


def migrate(sql: Sql) -> None:
    """Call it in a transaction. Nodes that start together take turns, and the first migrates.

    Raises `StateDirInUseError`, and changes nothing, while a node of an older version is alive.
    """
    if sql.execute("SHOW server_encoding").fetchone()[0] != "UTF8":
        raise StorageError("The database must be created with ENCODING 'UTF8'.")
    sql.execute("SELECT pg_advisory_xact_lock(?)", (MIGRATING,))
    sql.execute("CREATE TABLE IF NOT EXISTS turnkeeper_versions (version INTEGER PRIMARY KEY)")
    (version,) = sql.execute("SELECT count(*) FROM turnkeeper_versions").fetchone()
    if version > migrations.VERSION:
        raise StorageError("The database was written by a newer Turnkeeper. Upgrade this one.")
    if version == migrations.VERSION:
        return
    if version:
        _refuse_beside_older_nodes(sql, version)
    migrations.apply(sql, "postgres", version)
    for number in range(version + 1, migrations.VERSION + 1):
        sql.execute("INSERT INTO turnkeeper_versions VALUES (?)", (number,))


def _refuse_beside_older_nodes(sql: Sql, version: int) -> None:
    sql.execute("LOCK TABLE nodes IN EXCLUSIVE MODE")  # No lease is renewed until the commit.
    (count,) = sql.execute("SELECT count(*) FROM nodes WHERE expires_at > now()").fetchone()
    if count:
        raise StateDirInUseError(
            f"The database is at version {version}, and {count} older Turnkeeper node(s) are using "
            "it. Stop all nodes first, and the next start migrates it. "
            "A node that was killed counts for a few seconds more."
        )
