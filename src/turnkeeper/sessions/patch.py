"""The changes that a caller may ask of a row, and their rules."""

from typing import Any, Literal, TypedDict

from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.rows import Row

MAX_LABEL_CHARS = 512
THINKING_LEVELS = ("off", "minimal", "low", "medium", "high", "xhigh", "adaptive", "max")

_CHOICES: dict[str, tuple[object, ...]] = {
    "thinking_level": THINKING_LEVELS,
    "verbose_level": ("on", "off", "full"),
    "reasoning_level": ("on", "off", "stream"),
    "trace_level": ("on", "off", "raw"),
    "elevated_level": ("on", "off", "ask", "full"),
    "fast_mode": (True, False, "auto"),
    "response_usage": ("off", "on", "tokens", "full"),
    "group_activation": ("mention", "always"),
    "send_policy": ("allow", "deny"),
    "queue_mode": ("followup", "collect", "steer", "interrupt"),
}


class Changes(TypedDict, total=False):
    """The fields that `Session.patch` sets. `None` clears one."""

    label: str | None
    title: str | None
    category: str | None
    archived: bool | None
    pinned: bool | None
    paused: bool | None
    unread: bool | None
    model: str | None
    thinking_level: str | None
    verbose_level: str | None
    reasoning_level: str | None
    trace_level: str | None
    elevated_level: str | None
    fast_mode: bool | Literal["auto"] | None
    response_usage: str | None
    group_activation: str | None
    send_policy: str | None
    queue_mode: str | None
    spawned_by: str | None


def patched(row: Row, changes: Changes, now_ms: int, *, is_main: bool, is_running: bool) -> Row:
    """`changes["model"]` is a full `provider/model` by now."""
    is_only_read = set(changes) == {"unread"}  # Reading a session must not move it up the list.
    fields: dict[str, Any] = {} if is_only_read else {"updated_at": now_ms}
    for name, value in changes.items():
        fields |= _fields_for(name, value, row, now_ms)
    after = replace(row, **fields)
    if changes.get("archived"):
        if is_main:
            raise InvalidRequestError("An agent's main session cannot be archived.")
        if is_running:
            raise InvalidRequestError("A session cannot be archived while it has an active run.")
    if after.archived_at is None:
        return after
    if changes.get("pinned"):
        raise InvalidRequestError("An archived session cannot be pinned; restore it first.")
    return replace(after, pinned_at=None)


def _fields_for(name: str, value: object, row: Row, now_ms: int) -> dict[str, Any]:
    if name in _CHOICES:
        value = value.strip().lower() if isinstance(value, str) else value
        if value is not None and value not in _CHOICES[name]:
            choices = ", ".join(str(choice).lower() for choice in _CHOICES[name])
            raise InvalidRequestError(f"Invalid {name.replace('_', ' ')} {value!r}: use {choices}.")
        return {name: value}
    match name, value:
        case "label" | "title" | "category" | "spawned_by", None:
            return {name: None}
        case "label" | "title" | "category" | "spawned_by", str(text):
            if not 0 < len(text.strip()) <= MAX_LABEL_CHARS:
                raise InvalidRequestError(f"A {name} has 1 to {MAX_LABEL_CHARS} characters.")
            return {name: text.strip()}
        case "archived", bool() | None:
            return {"archived_at": (row.archived_at or now_ms) if value else None}
        case "pinned", bool() | None:
            return {"pinned_at": (row.pinned_at or now_ms) if value else None}
        case "paused", bool() | None:
            return {"paused_at": (row.paused_at or now_ms) if value else None}
        case "unread", True:
            return {"marked_unread_at": now_ms}
        case "unread", False | None:
            return {"marked_unread_at": None, "last_read_at": now_ms}
        case "model", None:
            return dict.fromkeys(("provider_override", "model_override", "model_override_source"))
        case "model", str(ref):
            provider, _, model = ref.partition("/")
            return {
                "provider_override": provider,
                "model_override": model,
                "model_override_source": "user",
            }
    raise InvalidRequestError(f"A session has no field {name!r} that can be set to {value!r}.")
