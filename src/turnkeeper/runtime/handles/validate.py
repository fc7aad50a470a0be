"""Checking what a caller hands over, before it goes to its session's actor."""

from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext, tracing
from turnkeeper.clock import Clock
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.record import Request
from turnkeeper.runs.settings import Settings
from turnkeeper.runs.waits import FOLLOW_UP_PREFIX
from turnkeeper.sessions.patch import THINKING_LEVELS
from turnkeeper.tools.outputs import restored
from turnkeeper.tools.tool import VALID_NAME
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import GATEWAY_PROVIDER, AssistantMessage, Text, Usage

MAX_MESSAGE_BYTES = 32 * 1024 * 1024
MAX_METADATA_BYTES = 256 * 1024
MAX_RUN_ID_CHARS = 512

_REQUEST = msgspec.json.Decoder(Request)


def checked(request: Request, run_id: str | None) -> Request:
    """`request` as it will read after a restart, so that a resumed run sees the same values."""
    if len(as_text(request.text, "A message")) > MAX_MESSAGE_BYTES:
        raise _too_large()
    if not request.text.strip() and not (request.images or request.files):
        raise InvalidRequestError("The message is blank: message or attachment required.")
    route = request.route
    if "\0" in request.text or (route and "\0" in f"{route.channel}{route.account}"):
        raise InvalidRequestError("A message must not contain null bytes.")
    check_run_id(run_id)
    if request.thinking_level not in (None, *THINKING_LEVELS):
        raise InvalidRequestError(f"A thinking level is one of {', '.join(THINKING_LEVELS)}.")
    if request.timeout_seconds is not None and not request.timeout_seconds > 0:
        raise InvalidRequestError("A run's time-out is more than 0 seconds.")
    if request.settings:
        _check_settings(request.settings)
    if not request.traceparent and (parent := tracing.traceparent()):
        request = replace(request, traceparent=parent)
    try:
        if request.metadata and len(jsontext.encode(request.metadata)) > MAX_METADATA_BYTES:
            raise InvalidRequestError(f"Metadata has at most {MAX_METADATA_BYTES:,} bytes.")
        if len(encoded := jsontext.encode(request)) > MAX_MESSAGE_BYTES:
            raise _too_large()
        stored = _REQUEST.decode(encoded)
    except (TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidRequestError(f"The message cannot be stored as JSON: {error}") from None
    if stored.output:
        if not stored.respond:
            raise InvalidRequestError("A message that asks for no reply cannot have an output.")
        restored(stored.output)  # A schema that cannot be enforced is refused now.
    return stored


def check_run_id(run_id: str | None) -> None:
    if run_id is not None and not _is_run_id(run_id):
        raise InvalidRequestError(
            f"An idempotency key is text of 1 to {MAX_RUN_ID_CHARS} characters."
        )
    if run_id and run_id.startswith(FOLLOW_UP_PREFIX):
        raise InvalidRequestError(f"An idempotency key must not start with {FOLLOW_UP_PREFIX!r}.")


def as_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{what} is text, not {type(value).__name__}.")
    return jsontext.well_formed(value)


def storable(value: Any) -> Any:
    try:
        return msgspec.json.decode(jsontext.encode(value))
    except (TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidRequestError(f"The value cannot be stored as JSON: {error}") from None


def injected_note(text: str, label: str | None, clock: Clock) -> Entry:
    """In the form that OpenClaw gives what its gateway, and no model, has written."""
    text = checked(Request(text=text), None).text
    message = AssistantMessage(
        (Text(f"[{label}]\n\n{text}" if label else text),),
        api="openai-responses",
        provider=GATEWAY_PROVIDER,
        model="gateway-injected",
        usage=Usage(),
        stop_reason="stop",
        timestamp=clock.now_ms(),
    )
    return Entry("message", clock.new_id(), message=message)


def _check_settings(settings: Settings) -> None:
    temperature, tokens, choice = (
        settings.temperature,
        settings.max_output_tokens,
        settings.tool_choice,
    )
    if not (
        temperature is None or (isinstance(temperature, int | float) and 0 <= temperature <= 2)
    ):
        raise InvalidRequestError("A temperature is a number from 0 to 2.")
    if not (tokens is None or (isinstance(tokens, int) and 0 < tokens < 2**31)):
        raise InvalidRequestError("max_output_tokens is a whole number above 0.")
    if not (choice is None or (isinstance(choice, str) and VALID_NAME.fullmatch(choice))):
        raise InvalidRequestError("tool_choice is auto, none, required or the name of a tool.")


def _too_large() -> InvalidRequestError:
    return InvalidRequestError(
        f"A message has at most {MAX_MESSAGE_BYTES:,} bytes, files included."
    )


def _is_run_id(run_id: Any) -> bool:
    return (
        isinstance(run_id, str)
        and 0 < len(run_id) <= MAX_RUN_ID_CHARS
        and run_id == jsontext.well_formed(run_id)
        and "\0" not in run_id
    )
