"""The three kinds of frame, for both ends of a connection. Bodies stay bytes until used."""

from typing import Any

import msgspec

from turnkeeper import jsontext

PROTOCOL = 4
MAX_FRAME_BYTES = 25 * 1024 * 1024
MAX_HANDSHAKE_BYTES = 64 * 1024
MAX_BUFFERED_BYTES = 50 * 1024 * 1024
TICK_SECONDS = 30

READ, WRITE, ADMIN = "operator.read", "operator.write", "operator.admin"
"""Each scope covers those before it."""

TOOL_EVENTS = "tool-events"
SESSION_SCOPED_EVENTS = "session-scoped-events"

NOTHING = msgspec.Raw(b"{}")


class _Frame(msgspec.Struct, frozen=True, tag_field="type", rename="camel", omit_defaults=True):
    pass


class RequestFrame(_Frame, frozen=True, tag="req", forbid_unknown_fields=True):
    id: str
    method: str
    params: msgspec.Raw = NOTHING
    traceparent: str | None = None
    """The span that a run which this request starts goes under."""


class Failure(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    code: str
    """`INVALID_REQUEST` or `UNAVAILABLE`."""
    message: str
    details: dict[str, Any] | None = None
    """`kind` is that of the `TurnkeeperError`; a refused `connect` has a `code`."""
    retryable: bool | None = None
    retry_after_ms: int | None = None


class ResponseFrame(_Frame, frozen=True, tag="res"):
    id: str
    ok: bool
    payload: msgspec.Raw = NOTHING
    error: Failure | None = None


class EventFrame(_Frame, frozen=True, tag="event"):
    event: str
    payload: msgspec.Raw = NOTHING
    seq: int | None = None
    """Counts the broadcasts that one connection has been sent."""


SERVER_FRAME: msgspec.json.Decoder[ResponseFrame | EventFrame] = msgspec.json.Decoder(
    ResponseFrame | EventFrame
)
"""For `jsontext.decode`."""


def request(request_id: str, method: str, params: object, traceparent: str | None = None) -> bytes:
    return jsontext.encode(RequestFrame(request_id, method, _raw(params), traceparent))


def response(request_id: str, payload: object) -> bytes:
    return jsontext.encode(ResponseFrame(request_id, True, _raw(payload)))


def refusal(request_id: str, error: Failure, payload: object = None) -> bytes:
    body = NOTHING if payload is None else _raw(payload)
    return jsontext.encode(ResponseFrame(request_id, False, body, error))


def event(name: str, payload: object) -> bytes:
    return b'{"type":"event","event":"%b","payload":%b}' % (name.encode(), jsontext.encode(payload))


def numbered(frame: bytes, seq: int) -> bytes:
    """An encoded event with its `seq`, so that a broadcast is encoded only once."""
    return b'%b,"seq":%d}' % (frame[:-1], seq)


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(jsontext.encode(value))
