"""The roles of `Storage` that are plain SQL, and so the same on every backend."""

import hashlib

from turnkeeper.storage.sql.connection import Transact, query, write
from turnkeeper.storage.sql.cron import CronTables
from turnkeeper.storage.sql.deliveries import Outbox
from turnkeeper.storage.sql.tokens import Tokens


class SharedTables:
    """A base class of every backend. See `Storage` for what each method promises."""

    def __init__(self, transact: Transact) -> None:
        self.cron = CronTables(transact)
        self.deliveries = Outbox(transact)
        self.tokens = Tokens(transact)
        self._transact = transact
        self._answered: set[str] = set()

    async def has_answered(self, address: str) -> bool:
        if address in self._answered:
            return True
        statement = "SELECT 1 FROM answered_addresses WHERE digest IN (?, '*')"
        return bool(await query(self._transact, statement, _digest(address)))

    async def note_answered(self, address: str) -> None:
        if address not in self._answered:
            statement = "INSERT INTO answered_addresses VALUES (?) ON CONFLICT DO NOTHING"
            await write(self._transact, statement, _digest(address))
            self._answered.add(address)


def _digest(address: str) -> str:
    """An address may hold a credential, so the address itself is not stored."""
    return hashlib.sha256(address.encode(errors="replace")).hexdigest()
