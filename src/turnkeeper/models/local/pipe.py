"""What the local model and its worker process say to each other, one JSON line at a time."""

from typing import Literal

import msgspec


class Prompt(msgspec.Struct):
    """One request, in the model's own format."""

    pieces: list[str]
    """Plain text at even positions, and a control token at each odd one."""
    max_output_tokens: int
    window_tokens: int
    temperature: float = 0
    call_opening: str | None = None
    """The start of a tool call with which the pieces end, and which the model must finish."""


class Event(msgspec.Struct, omit_defaults=True):
    """`ready` comes once. Each prompt gets any number of `text` and `call`, then another kind."""

    kind: Literal["ready", "text", "call", "stop", "length", "overflow", "error"]
    text: str = ""
    input: int = 0
    output: int = 0
