"""What the local model and its worker process say to each other, one JSON line at a time."""

from typing import Literal

import msgspec


class Prompt(msgspec.Struct):
    turns: list[tuple[str, str]]
    """Roles and texts."""
    max_output_tokens: int
    window_tokens: int


class Event(msgspec.Struct, omit_defaults=True):
    """`ready` comes once. Each prompt then gets any number of `text`, and one of the others."""

    kind: Literal["ready", "text", "stop", "length", "overflow", "error"]
    text: str = ""
    input: int = 0
    output: int = 0
