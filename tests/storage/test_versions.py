"""People's databases were made by these scripts. A change is a new version, with a migration."""

import hashlib

from turnkeeper.storage.files import journal
from turnkeeper.storage.postgres.schema import MIGRATIONS
from turnkeeper.storage.sql.tables import TABLES


def digest(*scripts):
    return hashlib.sha256("".join(scripts).encode()).hexdigest()[:16]


def test_no_migration_of_postgresql_is_edited():
    assert list(map(digest, MIGRATIONS)) == ["bba73e2f07aeb3ec"]


def test_the_journals_tables_change_only_with_its_version():
    assert (journal.SCHEMA_VERSION, digest(journal._SCHEMA, *TABLES)) == (1, "7e0d4f0cbd02f9d8")
