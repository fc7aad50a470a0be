"""End users' tokens, in SQL. Only a hash of each secret is kept."""

import hashlib
import secrets

import msgspec

from turnkeeper import jsontext
from turnkeeper.storage.sql.connection import Sql, for_each_row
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


def add(sql: Sql, token: Token) -> str:
    """Returns its secret, which nothing can tell again."""
    secret = PREFIX + secrets.token_urlsafe(32)
    values = (token.id, _digest(secret), jsontext.encode(token))
    sql.execute("INSERT INTO tokens VALUES (?, ?, ?)", values)
    return secret


def find(sql: Sql, secret: str) -> Token | None:
    found = sql.execute("SELECT token FROM tokens WHERE digest = ?", (_digest(secret),)).fetchone()
    return _TOKEN.decode(found[0]) if found else None


def existing(sql: Sql, ids: list[str]) -> set[str]:
    statement = "SELECT id FROM tokens WHERE id IN ({})"
    return {found for (found,) in for_each_row(sql, statement, [(each,) for each in ids])}


def every(sql: Sql) -> list[Token]:
    found = [
        _TOKEN.decode(token) for (token,) in sql.execute("SELECT token FROM tokens").fetchall()
    ]
    return sorted(found, key=lambda token: token.created_at)


def revoke(sql: Sql, token_id: str) -> bool:
    return sql.execute("DELETE FROM tokens WHERE id = ?", (token_id,)).rowcount > 0


def _digest(secret: str) -> str:
    """The secret is random, so it needs no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
