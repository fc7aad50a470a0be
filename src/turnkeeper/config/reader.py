"""Turns a tree of written settings into the schema's types, and notes the keys left over.

- Every error names the file and the path of the setting, and never quotes its value.
- Only the sections that are asked for are read, so a variable in an unused one may be missing.
"""

import functools
import math
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from turnkeeper.config.files import absolute_path
from turnkeeper.config.foreign import foreign_keys
from turnkeeper.config.schema import Secret, Section
from turnkeeper.config.tree import Node
from turnkeeper.config.units import ByteSize, Duration, Retention
from turnkeeper.config.variables import Secrets, substitute

S = TypeVar("S", bound=Section)

_LARGEST_NUMBER = 2**64
_UNQUOTED = (inspect.BoolType, inspect.IntType, inspect.FloatType)


class Reader:
    """Reads only what it is asked for, so a variable in an unused section may be missing."""

    def __init__(self, environ: Mapping[str, str], folder: Path, secrets: Node) -> None:
        self.environ = environ
        self._folder = folder
        self._secrets = Secrets(secrets, environ, folder)
        # Dicts as ordered sets: the defaults are read again for each agent.
        self.ignored: dict[str, None] = {}
        self.warnings: dict[str, None] = {}

    def section(
        self, kind: type[S], node: Node, handled: Collection[str] = (), /, **given: Any
    ) -> S:
        """Read an object. The caller has dealt with the `handled` keys and the `given` fields."""
        fields = _fields(kind)
        if kind.spellings:
            node = node.holding({kind.spellings.get(k, k): v for k, v in node.members.items()})
        self.note_leftovers(node, [*fields, *handled], foreign_keys(kind))
        values = dict(given)
        for key, field in fields.items():
            if field.name in given:
                continue
            # A user may mean "for ever" by a null retention, while the default would delete.
            if node[key].is_set or (key in node.members and _is(_plain(field.type), Retention)):
                values[field.name] = self.read(field.type, node[key])
            elif field.required:
                raise node[key].error("this key is required")
        return kind(**values)

    def optional(self, hint: Any, node: Node, default: Any = None) -> Any:
        return self.read(hint, node) if node.is_set else default

    def read(self, hint: Any, node: Node) -> Any:
        hint = _plain(hint)
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if hint is Any:
            return self._json(node)
        if _is(hint, Section):
            return self.section(hint, node)
        if origin is tuple:
            return tuple(self.read(arguments[0], element) for element in node.elements)
        if origin is dict:
            names = typing.get_args(arguments[0])
            if names:
                self.note_leftovers(node, names)
            return {
                key: self.read(arguments[1], member)
                for key, member in node.members.items()
                if (member.is_set or arguments[1] is Any) and (not names or key in names)
            }
        if hint == Secret:
            return self._secrets.resolve(node)
        return self._scalar(hint, node)

    def note_leftovers(
        self, node: Node, known: Collection[str], foreign: Collection[str] = ()
    ) -> None:
        for key, member in node.members.items():
            if key in known:
                continue
            if key in foreign:
                self.ignored[member.path] = None
            else:
                self.warn(member, f"unknown key, ignored.{_suggest(key, [*known, *foreign])}")

    def warn(self, node: Node, message: str) -> None:
        self.warnings[f"{node.place}: {message}"] = None

    def _json(self, node: Node) -> Any:
        if isinstance(node.value, dict):
            return {key: self._json(member) for key, member in node.members.items()}
        if isinstance(node.value, list):
            return [self._json(element) for element in node.elements]
        return substitute(node, self.environ) if isinstance(node.value, str) else node.value

    def _scalar(self, hint: Any, node: Node) -> Any:
        value = substitute(node, self.environ) if isinstance(node.value, str) else node.value
        if _is(hint, Duration) or hint is ByteSize:
            try:
                return hint.parse(value)
            except ValueError as error:
                raise node.error(str(error)) from None
        if hint is Path:
            if not isinstance(value, str) or not value.strip() or "\0" in value:
                raise node.error("expected a path")
            return absolute_path(value.strip(), self.environ, self._folder)
        # A variable can only hold text, so there "8080" is a number.
        return convert(hint, node.holding(value), from_text=value != node.value)


def convert(hint: Any, node: Node, *, from_text: bool) -> Any:
    """The node's value as a number, text, boolean or choice."""
    value = node.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        value = msgspec.convert(value, hint, strict=not from_text)
    except (msgspec.ValidationError, UnicodeError):
        kind = inspect.type_info(hint)
        is_quoted = isinstance(value, str) and not from_text and isinstance(kind, _UNQUOTED)
        advice = ", without quotes" if is_quoted else ""
        raise node.error(f"expected {_describe(kind)}{advice}") from None
    if isinstance(value, int | float) and (abs(value) > _LARGEST_NUMBER or math.isnan(value)):
        raise node.error("this number is out of range")
    return value


@functools.cache
def _fields(kind: type[Section]) -> dict[str, msgspec.structs.FieldInfo]:
    fields = msgspec.structs.fields(kind)
    return {field.encode_name: field for field in fields if field.name not in kind.derived}


def _plain(hint: Any) -> Any:
    """`X` for `X | None`."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        first, *others = typing.get_args(hint)
        if others == [types.NoneType]:
            return first
    return hint


def _is(hint: Any, base: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, base)


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return " or ".join(f'"{value}"' for value in kind.values)
        case inspect.UnionType():
            return " or ".join(map(_describe, kind.types))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            bounds = {"above": kind.gt, "from": kind.ge, "up to": kind.le}
            return noun + "".join(f" {word} {n:g}" for word, n in bounds.items() if n is not None)
        case _:
            return "text in quotes"


def _suggest(key: str, known: Collection[str]) -> str:
    import difflib  # Only a mistake pays for it.

    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(key.lower(), by_lower_case, n=1, cutoff=0.5)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""
