"""Which sessions are sub-agents of which, in SQL.

A link outlives both rows, so that an erasure finds the archive of a child that was cleaned up. It
holds only a hash of the parent's key, which may name a person.
"""

import hashlib

from turnkeeper.storage.sql.connection import Transact, query, write


class Children:
    """`Storage.children`. Each change is durable when it returns."""

    def __init__(self, transact: Transact) -> None:
        self._transact = transact

    async def link(self, parent_key: str, child_key: str) -> None:
        statement = "INSERT INTO children VALUES (?, ?) ON CONFLICT DO NOTHING"
        await write(self._transact, statement, child_key, _digest(parent_key))

    async def of(self, parent_key: str) -> list[str]:
        statement = "SELECT child_key FROM children WHERE parent_digest = ?"
        return sorted(key for (key,) in await query(self._transact, statement, _digest(parent_key)))

    async def unlink(self, child_key: str) -> None:
        await write(self._transact, "DELETE FROM children WHERE child_key = ?", child_key)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]
