"""What a session's heartbeats have told a chat lately, so that they do not tell it again."""

import hashlib

from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row

QUIET_MS = 24 * 3600 * 1000
"""How long the same alert is not sent again."""
_MOST_REMEMBERED = 100


def was_sent(row: Row, route: Inbound | None, text: str, now_ms: int) -> bool:
    """Whether this chat has lately had this alert, in any case and spacing."""
    return _digest(route, text) in _recent(row, now_ms)


def with_alert(row: Row, route: Inbound | None, text: str, now_ms: int) -> Row:
    """`row`, remembering that the alert was sent. It holds a digest, and none of the text."""
    recent = [*_recent(row, now_ms).items(), (_digest(route, text), now_ms)]
    return replace(row, heartbeat_alerts=dict(recent[-_MOST_REMEMBERED:]))


def _recent(row: Row, now_ms: int) -> dict[str, int]:
    sent = row.heartbeat_alerts or {}
    return {digest: at_ms for digest, at_ms in sent.items() if abs(now_ms - at_ms) < QUIET_MS}


def _digest(route: Inbound | None, text: str) -> str:
    chat = route and (route.channel, route.peer)
    return hashlib.blake2b(
        jsontext.encode([chat, text.casefold().split()]), digest_size=8
    ).hexdigest()
