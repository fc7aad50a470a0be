"""All that an end user is shown: what was said, and nothing of how the gateway works.

Every frame for a guest passes here on its way out. A field or an event that is not named is left
out, so that a new one stays the operator's until someone decides otherwise.
"""

from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.protocol.messages import Json
from turnkeeper.storage.sql.deliveries import apology

EVENTS = ("chat", "session.message", "sessions.changed", "tick", "shutdown")

_ROLES = ("user", "assistant", "system")
_BLOCKS = ("text", "image")
_OF_ANSWERS = """ok aborted runIds abortedRunId subscribed unavailableReason results place count
    totalCount limitApplied offset nextOffset hasMore totalMessages inFlightRun reason ts"""
_OF_RUNS = """runId seq state status phase deltaText replace notice answeredBy stopReason errorKind
    startedAt endedAt"""
_OF_MESSAGES = """message messages messageId role content type text data mimeType omitted bytes
    timestamp sender id name command __openclaw recordTimestampMs kind idempotencyKey truncated"""
_OF_SESSIONS = """key sessionKey sessionId agentId session sessions sessionInfo updatedAt archived
    hasActiveRun activeRunIds derivedTitle lastMessagePreview compacted"""
_FIELDS = frozenset(f"{_OF_ANSWERS} {_OF_RUNS} {_OF_MESSAGES} {_OF_SESSIONS}".split())
_FRAME = msgspec.json.Decoder(Json)


def shown(frame: bytes) -> bytes | None:
    """`None` for an event that is not for guests."""
    fields = jsontext.decode(frame, _FRAME)
    payload = fields.get("payload", {})
    if payload.get("type") == "hello-ok":  # It is written for its reader.
        return frame
    if "message" in payload and not _is_said(payload["message"]):
        if fields.get("event") == "session.message":
            return None
        payload = {"ok": False, "unavailableReason": "not_visible"}
    if fields["type"] == "event" and fields["event"] not in EVENTS:
        return None
    if (failure := fields.get("error")) and failure["code"] != "INVALID_REQUEST":
        failure["message"] = apology(failure["details"]["kind"])
    return jsontext.encode(fields | {"payload": _kept(payload) | _apologetic(payload)})


def _is_said(item: Any) -> bool:
    """False for a message, block or search hit that holds only tools' work or thinking."""
    if not isinstance(item, dict):
        return True
    if "role" not in item:
        return item.get("type", "text") in _BLOCKS
    blocks = item.get("content")
    has_words = not isinstance(blocks, list) or any(map(_is_said, blocks))
    return item["role"] in _ROLES and has_words


def _kept(value: Any) -> Any:
    if isinstance(value, list):
        return [_kept(each) for each in value if _is_said(each)]
    if isinstance(value, dict):
        return {name: _kept(each) for name, each in value.items() if name in _FIELDS}
    return value


def _apologetic(payload: Json) -> Json:
    """What stands for the cause of a run's failure, which may quote a provider or a path."""
    text = apology(payload.get("errorKind"))
    fields: Json = {name: text for name in ("error", "errorMessage") if name in payload}
    if payload.get("state") == "error":
        fields["message"] = {"role": "assistant", "content": [{"type": "text", "text": text}]}
    return fields
