"""What a caller may ask of one run's model calls."""

from typing import Any

import msgspec

AUTO, NONE, REQUIRED = "auto", "none", "required"
"""The values of `tool_choice` that are not the name of a tool."""
UNNAMED = "json"
"""Stands for the name of an output's type, where it has only a schema."""


class Output(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """What a run's answer must be."""

    schema: dict[str, Any]
    """A JSON Schema."""
    type_name: str | None = None
    """The Python type that the schema was made from."""


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """How the model is asked in one run. `None` leaves a setting to the config or the provider."""

    temperature: float | None = None
    max_output_tokens: int | None = None
    tool_choice: str | None = None
    output: Output | None = None
