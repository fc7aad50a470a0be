"""People's databases were made by these scripts. A change is a new version, with a migration."""

import hashlib

from turnkeeper.storage.sql.migrations import MIGRATIONS


def test_no_released_migration_is_edited():
    assert (
        hashlib.sha256("".join(MIGRATIONS[0][:3]).encode()).hexdigest()[:16] == "022c97d9ae4b76ad"
    )
