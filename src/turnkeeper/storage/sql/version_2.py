"""The migration from version 1 of the schema to version 2. See `migrations` for the rules."""

from turnkeeper.storage.sql.connection import Sql

SHARED = """
-- The SHA-256 of each model address that has ever answered. '*' stands for every address.
CREATE TABLE answered_addresses (digest TEXT PRIMARY KEY);
"""

POSTGRES = """
-- A node of version 1 gives no version. So one that was frozen, or was just starting, during the
-- migration can never renew its lease, and accepts nothing.
ALTER TABLE nodes ADD COLUMN version INTEGER NOT NULL DEFAULT 1;
ALTER TABLE nodes ALTER COLUMN version DROP DEFAULT;
"""


def rewrite(sql: Sql) -> None:
    """Version 1 did not record which addresses had answered, so all are assumed to have."""
    sql.execute("INSERT INTO answered_addresses VALUES ('*')")
