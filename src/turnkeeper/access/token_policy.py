"""All that an end user's token may do. Whatever is not allowed here is refused.

Requests pass `restricted` before their handler, and handlers get sessions only from `Call`, which
asks `check_reach`. Events follow from that: a guest hears only of sessions that it has reached.
What it is shown of them is for `guest_view` to say.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError
from turnkeeper.protocol.params.chat import ChatSend, Person
from turnkeeper.runtime.commands import parse_command
from turnkeeper.sessions import keys
from turnkeeper.storage.interface import Storage
from turnkeeper.storage.sql.tokens import Token

_OF_CHAT = frozenset({"session_key", "agent_id"})
_OF_SESSION = frozenset({"key", "agent_id"})
_DESCRIBED = frozenset({"include_derived_titles", "include_last_message"})
_SENT = frozenset({"message", "idempotency_key", "attachments", "session_id", "deliver"})

GUEST_PARAMS = {
    "chat.send": _OF_CHAT | _SENT,
    "chat.abort": _OF_CHAT | {"run_id", "preserve_side_runs"},
    "chat.history": _OF_CHAT | {"limit", "offset", "max_chars"},
    "chat.message.get": _OF_CHAT | {"message_id", "max_chars"},
    "agent.wait": {"session_key", "run_id", "timeout_ms"},
    "sessions.abort": _OF_SESSION | {"run_id"},
    "sessions.list": _DESCRIBED | {"limit", "offset", "search", "archived", "active_minutes"},
    "sessions.describe": _DESCRIBED | _OF_SESSION,
    "sessions.get": _OF_SESSION | {"limit"},
    "sessions.search": _OF_SESSION | {"query", "around"},
    "sessions.messages.subscribe": _OF_SESSION | {"after"},
    "sessions.messages.unsubscribe": _OF_SESSION,
}
"""The methods, each with the params that a guest may set."""

_HARMLESS_COMMANDS = ("status", "stop", "help", "compact", "new", "reset")


def check_method(token: Token, name: str, now_ms: int) -> None:
    if not token.is_valid(now_ms):
        raise InvalidRequestError("unauthorized: this token has expired")
    if name not in GUEST_PARAMS:
        raise InvalidRequestError(f"unauthorized: this token may not call {name[:100]}")


def restricted(token: Token, name: str, params: Any) -> Any:
    """`params` as the handler gets them: a message is from the token's sender."""
    for field in msgspec.structs.fields(params):
        if field.name not in GUEST_PARAMS[name] and getattr(params, field.name) != field.default:
            raise InvalidRequestError(f"unauthorized: this token may not set {field.encode_name}")
    if not isinstance(params, ChatSend):
        return params
    # `commands.allowFrom` may admit the sender, but never to choose a model or another setting.
    command, argument = parse_command(params.message) or (None, "")
    may_count = command and command.name in _HARMLESS_COMMANDS and not argument
    sender = Person(token.sender.id, token.sender.name)
    return replace(params, sender=sender, authorised=None if may_count else False)


def check_reach(token: Token, key: str, storage: Storage) -> None:
    reaches = keys.matcher(token.sessions)
    if not reaches(key):
        raise InvalidRequestError(f"unauthorized: this token does not reach {key}")
    parent = keys.thread_parent(key)
    if parent and not reaches(parent) and not storage.row(key):
        raise InvalidRequestError(
            f"unauthorized: this token does not reach {parent}, whose context a new thread copies"
        )
