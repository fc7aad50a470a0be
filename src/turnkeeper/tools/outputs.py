"""Typed answers: the schema that a model is asked for, and reading what it wrote.

A run stores its `Output`, which is a schema and perhaps the name of a Python type. A process that
has a type of that name and schema checks with the type, validators and all, and gives instances of
it. Any other checks with the schema, and gives plain JSON. Nothing is imported to find a type.
"""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any, get_origin

import msgspec

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError, RunFailedError, ToolError
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.settings import Output
from turnkeeper.tools.schemas import (
    MismatchError,
    NotUnderstoodError,
    Schema,
    checker,
    rooted,
    unquoted,
)
from turnkeeper.tools.shapes import Shape, shape_of

INVALID_OUTPUT = "invalid_output"
MAX_SCHEMA_BYTES = 256 * 1024
WRAPPER_KEY = "value"
"""Providers hold a reply only to the schema of an object, so any other is asked for inside one."""

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
_ANY_JSON = msgspec.json.Decoder()


class OutputType:
    """What a run's answer must be."""

    def __init__(self, shape: Shape, type_name: str | None) -> None:
        self.stored = Output(shape.schema, type_name)
        self.convert = shape.read
        """From an answer's JSON to a value of the type. Raises `MismatchError`."""
        self._is_wrapped = (schema := rooted(shape.schema)).get("type") != "object"
        self.asked_schema = _wrapped(shape.schema) if self._is_wrapped else schema

    def read(self, text: str) -> Any:
        """The checked JSON of an answer. Raises `MismatchError`, saying what is wrong with it."""
        value = _decoded(text)
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {WRAPPER_KEY}:
            value = value[WRAPPER_KEY]
        value = unquoted(value, self.stored.schema)
        self.convert(value)
        return value


def output_type(wanted: Any) -> OutputType:
    """For a type, or a JSON Schema. Raises `InvalidRequestError` if it could not be enforced."""
    try:
        if not isinstance(wanted, Mapping):
            found = _of_type(wanted) if isinstance(wanted, type) else _of_type.__wrapped__(wanted)
            _recent(found.stored.type_name)[:] = [found]
            return found
        if len(encoded := jsontext.encode(dict(wanted))) > MAX_SCHEMA_BYTES:
            raise NotUnderstoodError(f"a schema has at most {MAX_SCHEMA_BYTES:,} bytes")
        return _of_schema(encoded)
    except (NotUnderstoodError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"The output cannot be checked: {error}.") from None


def restored(stored: Output) -> OutputType:
    """The type that a run was sent with, if this process has it, and else the run's schema."""
    found = _named(stored.type_name) if stored.type_name else None
    return found if found and found.stored == stored else output_type(stored.schema)


def value_of(outcome: Outcome, known: OutputType | None) -> Any:
    """A run's typed answer, as the `known` type or the one that it names; `None` if it has none.

    Raises `RunFailedError` if there is none for a `known` type, or the type no longer accepts it.
    """
    if not (known or outcome.output_type):
        return None
    try:
        if not outcome.output_type:
            raise MismatchError([("", "no model answered")])
        value, known = _decoded(outcome.text), known or _named(outcome.output_type)
        return known.convert(value) if known else value
    except (MismatchError, ToolError) as error:
        raise RunFailedError(INVALID_OUTPUT, f"The run has no valid output: {error}.") from None


def _named(type_name: str) -> OutputType | None:
    module, _, path = type_name.partition(":")
    with suppress(AttributeError, KeyError, NotUnderstoodError, TypeError):
        return _of_type(reduce(getattr, path.split("."), sys.modules[module]))
    return next(iter(_recent(type_name)), None)


@lru_cache(maxsize=256)
def _recent(type_name: str) -> list[OutputType]:
    """Holds the latest type of this name, for those that no module has, such as `list[Item]`."""
    return []


@lru_cache(maxsize=256)
def _of_type(hint: Any) -> OutputType:
    is_class = isinstance(hint, type) and not get_origin(hint)
    shape = shape_of(hint)
    schema = _ANY_JSON.decode(jsontext.encode(shape.schema))  # As it will read after a restart.
    name = f"{hint.__module__}:{hint.__qualname__}" if is_class else repr(hint)
    return OutputType(Shape(schema, shape.read), name)


@lru_cache(maxsize=64)
def _of_schema(encoded: bytes) -> OutputType:
    schema = _ANY_JSON.decode(encoded)
    return OutputType(Shape(schema, checker(schema)), None)


def _wrapped(schema: Schema) -> Schema:
    shared: Schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    inner = {key: each for key, each in schema.items() if key not in shared and key != "$schema"}
    return {
        "type": "object",
        "properties": {WRAPPER_KEY: inner},
        "required": [WRAPPER_KEY],
        **shared,
    }


def _decoded(text: str) -> Any:
    """A model that was asked only in words may put its JSON in a code block."""
    blocks = _FENCED.findall(text)
    for candidate in (text, *blocks) if len(blocks) == 1 else (text,):
        with suppress(msgspec.DecodeError):
            return jsontext.decode(candidate.encode(), _ANY_JSON)
    raise MismatchError([("", "it is not JSON")])
