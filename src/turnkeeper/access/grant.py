"""What one caller may do and see."""

from collections.abc import Collection
from typing import NamedTuple

from turnkeeper.access.token_filter import EndUserView, View
from turnkeeper.config.schema import EndUsers
from turnkeeper.errors import InvalidRequestError
from turnkeeper.protocol.frames import ADMIN, READ, WRITE
from turnkeeper.storage.sql.tokens import Token

SCOPES = (READ, WRITE, ADMIN)
"""Each covers those before it."""


class ForbiddenError(InvalidRequestError):
    """The caller is known, and may not do this."""


class Grant(NamedTuple):
    scopes: Collection[str]
    token: Token | None = None
    """An end user's token, which narrows the scopes to what `token_policy` allows."""
    view: View = View()
    is_stored_token: bool = False
    """False for the operator, and for a user whom the host program has identified."""

    def allows(self, scope: str) -> bool:
        return any(each in self.scopes for each in SCOPES[SCOPES.index(scope) :])

    def require(self, scope: str) -> None:
        if not self.allows(scope):
            raise ForbiddenError(f"missing scope: {scope}")


OPERATOR = Grant(SCOPES)


def end_user(token: Token, config: EndUsers, *, is_stored: bool) -> Grant:
    return Grant((READ, WRITE), token, EndUserView(config.show_tools), is_stored)
