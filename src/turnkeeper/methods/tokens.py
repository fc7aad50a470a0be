"""The handlers of `tokens.*`: end users' tokens."""

import secrets

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Name, Params, Positive
from turnkeeper.protocol.params.chat import Person
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.storage.sql import tokens
from turnkeeper.transcript.messages import Sender


class Create(Params, frozen=True):
    sessions: Name
    expires_in_ms: Positive | None = None
    sender: Person | None = None


class Revoke(Params, frozen=True):
    id: Name


async def tokens_create(call: Call, params: Create) -> Json:
    """Make an end user's token. Gives `{secret, token}`."""
    token_id, now, person = secrets.token_hex(6), call.now_ms(), params.sender
    pattern = canonical_key(params.sessions, call.config)
    if not set(filter(str.isupper, params.sessions)) <= set(pattern):
        raise InvalidRequestError(
            f"Session keys ignore case, so {params.sessions!r} would also reach a user whose id"
            " differs only in case. Write the pattern in lower case."
        )
    token = tokens.Token(
        token_id,
        pattern,
        Sender(person.id, person.name) if person else Sender(f"token:{token_id}"),
        now,
        params.expires_in_ms and now + params.expires_in_ms,
    )
    secret = await call.runtime.storage.tokens.add(token)
    return {"secret": secret, "token": token}


async def tokens_list(call: Call, params: Params) -> Json:
    """Gives `{tokens}`, without their secrets."""
    return {"tokens": await call.runtime.storage.tokens.every()}


async def tokens_revoke(call: Call, params: Revoke) -> Json:
    """Revoke a token and close its connections, this gateway's before the answer."""
    if not await call.runtime.storage.tokens.revoke(params.id):
        raise InvalidRequestError(f"There is no token {params.id!r}.")
    await call.hub.disconnect_lapsed_tokens()
    return {"ok": True, "id": params.id}
