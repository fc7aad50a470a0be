"""The roles of `Storage` that are plain SQL, and so the same on every backend."""

import hashlib

from turnkeeper.storage.sql.connection import Transact


class SharedTables:
    """A base class of every backend. See `Storage` for what each method promises."""

    def __init__(self, transact: Transact) -> None:
        self._transact = transact
        self._answered: set[str] = set()

    async def has_answered(self, address: str) -> bool:
        if address in self._answered:
            return True
        statement = "SELECT 1 FROM answered_addresses WHERE digest IN (?, '*')"
        digest = _digest(address)
        return bool(await self._transact(lambda sql: sql.execute(statement, (digest,)).fetchall()))

    async def note_answered(self, address: str) -> None:
        if address not in self._answered:
            statement = "INSERT INTO answered_addresses VALUES (?) ON CONFLICT DO NOTHING"
            await self._transact(lambda sql: sql.execute(statement, (_digest(address),)).rowcount)
            self._answered.add(address)


def _digest(address: str) -> str:
    """An address may hold a credential, so the address itself is not stored."""
    return hashlib.sha256(address.encode(errors="replace")).hexdigest()
