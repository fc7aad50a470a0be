"""All that an end user's token may do. Whatever is not allowed here is refused. All pure.

An end user gets events only for sessions that they have sent to or subscribed to, and
`check_reach` guards both. `token_filter` decides what they are shown of those sessions.
"""

from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from turnkeeper.access.grant import ForbiddenError
from turnkeeper.protocol.params.chat import ChatEdit, ChatRegenerate, ChatSend, Person
from turnkeeper.protocol.params.waits import Approve, ListWaits
from turnkeeper.runtime.actor.commands import parse_command
from turnkeeper.sessions import keys
from turnkeeper.storage.sql.tokens import Token

P = TypeVar("P")

_OF_CHAT = frozenset({"session_key", "agent_id"})
_OF_SESSION = frozenset({"key", "agent_id"})
_DESCRIBED = frozenset({"include_derived_titles", "include_last_message"})
_SENT = frozenset({"message", "idempotency_key", "attachments", "session_id", "deliver"})

END_USER_PARAMS = {
    "chat.send": _OF_CHAT | _SENT,
    "chat.retry": _OF_CHAT | {"run_id", "idempotency_key"},
    "chat.abort": _OF_CHAT | {"run_id", "preserve_side_runs"},
    "chat.edit": _OF_CHAT | {"message_id", "idempotency_key", "message", "attachments"},
    "chat.regenerate": _OF_CHAT | {"message_id", "idempotency_key"},
    "chat.history": _OF_CHAT | {"limit", "offset", "max_chars"},
    "chat.message.get": _OF_CHAT | {"message_id", "max_chars"},
    "chat.pending": _OF_CHAT,
    "markdown.parse": {"texts"},
    "agent.wait": {"session_key", "run_id", "timeout_ms"},
    "sessions.abort": _OF_SESSION | {"run_id"},
    "sessions.list": _DESCRIBED | {"limit", "offset", "search", "archived", "active_minutes"},
    "sessions.describe": _DESCRIBED | _OF_SESSION,
    "sessions.patch": _OF_SESSION | {"title", "pinned", "create"},
    "sessions.delete": _OF_SESSION,
    "sessions.get": _OF_SESSION | {"limit"},
    "sessions.search": _OF_SESSION | {"query", "around", "limit"},
    "sessions.messages.subscribe": _OF_SESSION | {"after"},
    "sessions.messages.unsubscribe": _OF_SESSION,
    "waits.list": {"session_key", "after", "limit"},
    "waits.get": {"id"},
    "waits.approve": {"id", "by"},
    "waits.deny": {"id", "reason", "by"},
}
"""The methods, each with the params that an end user may set."""

_HARMLESS_COMMANDS = ("status", "stop", "help", "compact", "new", "reset")


def check_method(token: Token, name: str, now_ms: int) -> None:
    if not token.is_valid(now_ms):
        raise ForbiddenError("unauthorized: this token has expired")
    if name not in END_USER_PARAMS:
        raise ForbiddenError(f"unauthorized: this token may not call {name[:100]}")


def restricted(token: Token, name: str, params: P) -> P:
    """`params` as the handler gets them: as from the token's sender."""
    for field in _forbidden_fields(name, cast(Any, type(params))):
        if getattr(params, field.name) != field.default:
            raise ForbiddenError(f"unauthorized: this token may not set {field.encode_name}")
    if isinstance(params, ChatEdit | ChatRegenerate | Approve):
        return replace(params, by=token.sender.id)
    if isinstance(params, ListWaits):
        return replace(params, user=token.sender.id)
    if not isinstance(params, ChatSend):
        return params
    # `commands.allowFrom` may admit the sender, but never to choose a model or another setting.
    command, argument = parse_command(params.message) or (None, "")
    may_count = command and command.name in _HARMLESS_COMMANDS and not argument
    sender = Person(token.sender.id, token.sender.name)
    return replace(params, sender=sender, authorised=None if may_count else False)


def check_reach(token: Token, key: str) -> None:
    if not keys.matcher(token.sessions)(key):
        raise ForbiddenError(f"unauthorized: this token does not reach {key}")


def refusal_to_start(token: Token, key: str) -> ForbiddenError | None:
    """Why the token may use the session `key` only once it exists, if that is so."""
    parent = keys.thread_parent(key)
    if not parent or keys.matcher(token.sessions)(parent):
        return None
    return ForbiddenError(
        f"unauthorized: this token does not reach {parent}, whose context a new thread copies"
    )


@cache
def _forbidden_fields(name: str, params: type[msgspec.Struct]) -> list[msgspec.structs.FieldInfo]:
    fields = msgspec.structs.fields(params)
    return [field for field in fields if field.name not in END_USER_PARAMS[name]]
