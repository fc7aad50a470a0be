"""End users' tokens, in SQL. Only a hash of each secret is kept."""

import hashlib
import secrets
from collections.abc import Iterable
from operator import attrgetter

import msgspec

from turnkeeper import jsontext
from turnkeeper.storage.sql.connection import Transact, for_each_row, query, storable, write
from turnkeeper.transcript.messages import Sender

PREFIX = "tk_"


class Token(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    sessions: str
    """The keys that it reaches. `*` stands for any text."""
    sender: Sender
    created_at: int
    expires_at: int | None

    def is_valid(self, now_ms: int) -> bool:
        return self.expires_at is None or now_ms < self.expires_at


_TOKEN = msgspec.json.Decoder(Token)


class Tokens:
    """`Storage.tokens`. Each change is durable when it returns."""

    def __init__(self, transact: Transact) -> None:
        self._transact = transact

    async def add(self, token: Token) -> str:
        """Store `token` and return its secret, which cannot be read again."""
        secret = PREFIX + secrets.token_urlsafe(32)
        values = (token.id, _digest(secret), jsontext.encode(token))
        await write(self._transact, "INSERT INTO tokens VALUES (?, ?, ?)", *values)
        return secret

    async def find(self, secret: str) -> Token | None:
        """The token that has this secret, even if it has expired."""
        statement = "SELECT token FROM tokens WHERE digest = ?"
        found = await query(self._transact, statement, _digest(secret))
        return _TOKEN.decode(found[0][0]) if found else None

    async def existing(self, ids: Iterable[str]) -> set[str]:
        """Those of `ids` that have not been revoked."""
        statement, asked = "SELECT id FROM tokens WHERE id IN ({})", [(each,) for each in ids]
        found = await self._transact(lambda sql: for_each_row(sql, statement, asked))
        return {token_id for (token_id,) in found}

    async def every(self) -> list[Token]:
        """All of them, oldest first."""
        found = await query(self._transact, "SELECT token FROM tokens")
        return sorted((_TOKEN.decode(token) for (token,) in found), key=attrgetter("created_at"))

    async def revoke(self, token_id: str) -> bool:
        """Returns `False` if there is no such token."""
        statement = "DELETE FROM tokens WHERE id = ?"
        return await write(self._transact, statement, storable(token_id)) > 0


def _digest(secret: str) -> str:
    """The secret is random, so it needs no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
