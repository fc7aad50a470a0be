"""From a client's bytes to typed params.

Errors keep the wording that OpenClaw's clients match.
"""

import math
import re
from typing import Any, TypeVar

import msgspec

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError, QuotaError, TurnkeeperError
from turnkeeper.protocol.frames import NOTHING, Failure, RequestFrame, ResponseFrame

T = TypeVar("T")

MAX_DEPTH = 64
MAX_ID_CHARS = 512
MAX_COMPLAINT_CHARS = 300
NO_ID = "invalid"

# Only in a union does msgspec insist on the tag.
_FRAME: msgspec.json.Decoder[RequestFrame | ResponseFrame] = msgspec.json.Decoder(
    RequestFrame | ResponseFrame
)
_ANYTHING = msgspec.json.Decoder()
_COMPLAINT = re.compile(r"(.*?)(?: - at `\$([\w.\[\]]*)`)?", re.DOTALL)
_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


class DetailedError(InvalidRequestError):
    """A refusal that clients tell apart by its `details`."""

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.details = details


class BadFrameError(InvalidRequestError):
    def __init__(self, problem: str, frame: object) -> None:
        super().__init__(f"invalid request frame: {problem}")
        given = frame.get("id") if isinstance(frame, dict) else None
        self.request_id = given if isinstance(given, str) and _is_id(given) else NO_ID


def read_request(data: bytes) -> RequestFrame | None:
    """`None` for what is not JSON at all. Raises `BadFrameError`."""
    try:
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
            _check_depth(jsontext.decode(data, _ANYTHING))
        try:
            frame = jsontext.decode(data, _FRAME)
        except msgspec.ValidationError as error:
            raise BadFrameError(_reworded(error), jsontext.decode(data, _ANYTHING)) from None
    except msgspec.ValidationError as error:  # A number that no float can hold.
        raise BadFrameError(_reworded(error), None) from None
    except msgspec.DecodeError as error:
        if isinstance(error.__context__, RecursionError):
            raise BadFrameError(str(error), None) from None
        return None
    if not isinstance(frame, RequestFrame):
        raise BadFrameError("at /type: must be 'req'", None)
    if not _is_id(frame.id):
        raise BadFrameError(f"at /id: must have 1 to {MAX_ID_CHARS} characters", None)
    return frame


def read_params(method: str, data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode the params of `method`. Raises `InvalidRequestError`, which names the bad field."""
    try:
        return jsontext.decode(bytes(NOTHING) if data == b"null" else data, decoder)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"invalid {method} params: {_reworded(error)}") from None


def check_depth(data: bytes) -> None:
    """Raise `InvalidRequestError` for JSON that is nested more than `MAX_DEPTH` deep."""
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        _check_depth(read_params("request", data, _ANYTHING))


def failure_of(error: TurnkeeperError) -> Failure:
    """An error as the `error` of a response."""
    details = {"kind": error.kind, **(error.details if isinstance(error, DetailedError) else {})}
    if isinstance(error, QuotaError):
        wait_ms = math.ceil(error.retry_after_seconds * 1000)
        return Failure("UNAVAILABLE", str(error), details | {"quota": error.quota}, True, wait_ms)
    if isinstance(error, InvalidRequestError):
        return Failure("INVALID_REQUEST", str(error), details)
    return Failure("UNAVAILABLE", str(error), details, error.retryable)


def _is_id(text: str) -> bool:
    return 0 < len(text) <= MAX_ID_CHARS


def _check_depth(frame: object) -> None:
    level: list[Any] = [frame] if isinstance(frame, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for some in members for each in some if isinstance(each, dict | list)]
    if level:
        raise BadFrameError(f"JSON is nested more than {MAX_DEPTH} deep", frame)


def _reworded(error: msgspec.DecodeError) -> str:
    parts = _COMPLAINT.fullmatch(str(error)[:MAX_COMPLAINT_CHARS])
    assert parts is not None
    problem, path = parts[1], re.sub(r"[.\[]", "/", parts[2] or "").replace("]", "")
    if field := _FIELD.fullmatch(problem):
        unknown = field[1] == "contains unknown"
        problem = f"{'unexpected' if unknown else 'must have required'} property '{field[2]}'"
    first = problem[:1] if problem.startswith("JSON") else problem[:1].lower()
    return f"at {path or 'root'}: {first}{problem[1:]}"
