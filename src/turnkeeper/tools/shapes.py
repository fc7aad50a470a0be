"""From a type annotation to its JSON Schema, and to a function that reads a value of that type.

Invariants:

- Nothing in an annotation is passed over. What cannot be enforced raises `NotUnderstoodError`
  when the shape is made, and never later.
- A type that msgspec understands whole goes to msgspec, and Pydantic's own types and validators go
  to Pydantic. Each ignores the other's constraints, so a type that mixes them, or that uses
  `annotated_types`, is taken apart here until its parts can be handed over.
- Pydantic is imported only once one of its objects is seen, so the program has imported it already.
"""

import dataclasses
import inspect
from collections import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, repeat
from pathlib import Path, PurePath, PurePosixPath
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from turnkeeper import jsontext
from turnkeeper.tools.constraints import Limit, Metadata
from turnkeeper.tools.docstrings import split_docstring
from turnkeeper.tools.hints import NO_DEFAULT, Field, fields_of, is_pydantic_type, unwrapped, walk
from turnkeeper.tools.results import UnsendableError, to_json
from turnkeeper.tools.schemas import (
    MismatchError,
    NotUnderstoodError,
    Schema,
    alternatives,
    path_of,
    types_of,
    unquoted,
)

Read = Callable[[Any], Any]

_COLLECTIONS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    tuple: tuple,
}
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Shape(msgspec.Struct, frozen=True):
    """A type, as a model is told of it and as its values are checked."""

    schema: Schema
    read: Read
    """From decoded JSON to a value of the type. Raises `MismatchError`."""


def shape_of(hint: Any) -> Shape:
    """The shape of any type that a tool could take. Raises `NotUnderstoodError`."""
    builder = _Builder()
    return builder.finish(builder.shape(hint))


def shape_of_parameters(fields: Sequence[Field], descriptions: Mapping[str, str]) -> Shape:
    """An object of these parameters, read as a `dict` by their names in Python."""
    builder = _Builder()
    return builder.finish(builder.record(fields, descriptions, "parameter"))


class _Builder:
    """Makes the shapes of one schema, which share its `$defs`."""

    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._root = {"$defs": self._definitions}
        self._classes: dict[Any, Shape] = {}

    def finish(self, shape: Shape) -> Shape:
        schema = {**shape.schema, **self._root} if self._definitions else shape.schema
        return Shape(schema, lambda value: shape.read(unquoted(value, schema)))

    def shape(self, hint: Any) -> Shape:
        if all(_suits_msgspec(*part) for part in walk(hint)):
            with suppress(TypeError, ValueError):  # Such as a union of two dataclasses.
                return self._by_msgspec(hint)
        bare, items = unwrapped(hint)
        if items:
            return self._annotated(bare, Metadata.of(items))
        origin, arguments = get_origin(bare) or bare, get_args(bare)
        if is_pydantic_type(bare):
            return self._by_pydantic(bare)
        if origin in (Union, UnionType):
            return self._union([self.shape(member) for member in arguments])
        if origin in (dict, abc.Mapping, abc.MutableMapping):
            return self._mapping(*map(self.shape, arguments))
        if origin is tuple and ... not in arguments:
            return self._tuple([self.shape(item) for item in arguments])
        if origin in _COLLECTIONS:
            return self._collection(_COLLECTIONS[origin], self.shape(arguments[0]))
        if (fields := fields_of(bare)) is not None:
            return self._classes.get(bare) or self._class(bare, fields)
        if bare in (Path, PurePath, PurePosixPath):
            return Shape({"type": "string"}, lambda value: bare(_read(str, value)))
        if bare is object:
            return self.shape(Any)
        raise NotUnderstoodError(f"JSON cannot carry the type {inspect.formatannotation(bare)}")

    def record(self, fields: Sequence[Field], descriptions: Mapping[str, str], noun: str) -> Shape:
        properties, readers = {}, {}
        for field in fields:
            try:
                shape = self.shape(field.hint)
            except NotUnderstoodError as error:
                raise NotUnderstoodError(f"{noun} {field.name!r}: {error}") from None
            properties[field.key] = _described(shape.schema, descriptions.get(field.name))
            readers[field.key] = shape.read
            if field.default is not NO_DEFAULT:
                with suppress(UnsendableError):
                    properties[field.key] |= {"default": _as_default(field.default)}

        def read(value: Any) -> dict[str, Any]:
            value = _read(dict[str, Any], value)
            if missing := [each.key for each in fields if each.required and each.key not in value]:
                raise MismatchError(("", f"missing required field `{key}`") for key in missing)
            given = [field for field in fields if field.key in value]
            values = _read_all((each.key, readers[each.key], value[each.key]) for each in given)
            made = {each.name: each.make_default() for each in fields if each.make_default}
            return made | {field.name: each for field, each in zip(given, values, strict=True)}

        required = [field.key for field in fields if field.required]
        return Shape({"type": "object", "properties": properties, "required": required}, read)

    def _annotated(self, bare: Any, metadata: Metadata) -> Shape:
        if metadata.for_pydantic:
            inner = self._by_pydantic(bare, metadata.for_pydantic)
        else:
            inner = self.shape(bare)
        schema = inner.schema | metadata.notes
        for limit in metadata.limits:
            schema = limit.written_into(schema, self._root)
        limits = metadata.own_limits if metadata.for_pydantic else metadata.limits
        return Shape(schema, lambda value: _within(limits, inner.read(value)))

    def _union(self, members: Sequence[Shape]) -> Shape:
        def misfit(value: Any, member: Shape) -> tuple[bool, int]:
            """A member that needs no conversion goes first, then the one that knows most keys."""
            options = list(alternatives(member.schema, self._root))
            known = {key for option in options for key in option.get("properties", ())}
            unknown = len(value.keys() - known) if isinstance(value, dict) else 0
            return _JSON_TYPES.get(type(value)) not in types_of(options), unknown

        def read(value: Any) -> Any:
            errors = []
            for member in sorted(members, key=partial(misfit, value)):
                try:
                    return member.read(value)
                except MismatchError as error:
                    errors.append(error)
            raise errors[0]

        return Shape({"anyOf": [member.schema for member in members]}, read)

    def _mapping(self, keys: Shape, values: Shape) -> Shape:
        def read(value: Any) -> dict[Any, Any]:
            value = _read(dict[str, Any], value)
            names = _read_all(zip(value, repeat(keys.read), value))
            items = _read_all(zip(value, repeat(values.read), value.values()))
            return dict(zip(names, items, strict=True))

        schema = {"type": "object", "additionalProperties": values.schema}
        if keys.schema.get("type") == "string" and len(keys.schema) > 1:
            schema["propertyNames"] = keys.schema
        return Shape(schema, read)

    def _collection(self, build: type, item: Shape) -> Shape:
        def read(value: Any) -> Any:
            return build(_read_all(zip(count(), repeat(item.read), _read(list, value))))

        return Shape({"type": "array", "items": item.schema}, read)

    def _tuple(self, items: Sequence[Shape]) -> Shape:
        size = len(items)
        exact = Annotated[list[Any], msgspec.Meta(min_length=size, max_length=size)]

        def read(value: Any) -> tuple[Any, ...]:
            return tuple(_read_all(zip(count(), [x.read for x in items], _read(exact, value))))

        schemas = [item.schema for item in items]
        sizes = {"minItems": size, "maxItems": size}
        return Shape({"type": "array", "prefixItems": schemas, **sizes}, read)

    def _class(self, hint: Any, fields: Sequence[Field]) -> Shape:
        cls = get_origin(hint) or hint
        config = getattr(cls, "__struct_config__", None)
        if config and config.array_like:
            raise NotUnderstoodError(f"{cls.__name__} is array_like, so it takes only msgspec.Meta")
        tag = {config.tag_field: config.tag} if config and config.tag is not None else {}
        closed = bool(config and config.forbid_unknown_fields)

        def read(value: Any) -> Any:
            arguments = record.read(value)
            if wrong := [key for key in tag if value.get(key) != tag[key]]:
                raise MismatchError((f".{key}", f"must be {tag[key]!r}") for key in wrong)
            if closed and (unknown := value.keys() - schema["properties"].keys()):
                raise MismatchError(("", f"unknown field `{key}`") for key in sorted(unknown))
            try:
                return cls(**arguments)
            except (TypeError, ValueError) as error:  # From `__post_init__`, as msgspec has it.
                raise MismatchError([("", str(error))]) from None

        # It is registered before its fields are looked at, as they may refer to it.
        name = next(name for name in _names(cls.__name__) if name not in self._definitions)
        schema = self._definitions[name] = {"type": "object"}
        self._classes[hint] = Shape({"$ref": f"#/$defs/{name}"}, read)
        summary, descriptions = split_docstring(_docstring(cls), [each.name for each in fields])
        record = self.record(fields, descriptions, f"{cls.__name__}'s field")
        schema |= _described(record.schema, summary)
        schema["properties"] |= {key: {"enum": [value]} for key, value in tag.items()}
        schema["required"] += tag
        schema |= {"additionalProperties": False} if closed else {}
        return self._classes[hint]

    def _by_msgspec(self, hint: Any) -> Shape:
        schema = self._adopt(partial(msgspec.json.schema, hint), "{name}")
        return Shape(schema, partial(_read, hint))

    def _by_pydantic(self, bare: Any, items: Sequence[Any] = ()) -> Shape:
        import pydantic

        for _, metadata in walk(bare):
            if ignored := Metadata.of(metadata).own_limits:
                raise NotUnderstoodError(f"Pydantic would ignore that a value {ignored[0].demand}")
        try:
            adapter = pydantic.TypeAdapter[Any](Annotated[bare, *items] if items else bare)
            schema = self._adopt(adapter.json_schema, "{model}")
        except (pydantic.PydanticUserError, NameError, TypeError, RuntimeError) as error:
            raise NotUnderstoodError(str(error).partition("\n")[0].rstrip(".")) from None

        def read(value: Any) -> Any:
            try:
                return adapter.validate_json(jsontext.encode(value))  # A strict date is text too.
            except pydantic.ValidationError as error:
                problems = ((path_of(each["loc"]), each["msg"]) for each in error.errors())
                raise MismatchError(problems) from None

        return Shape(schema, read)

    def _adopt(self, generate: Callable[..., Schema], placeholder: str) -> Schema:
        """A library's schema, with its `$defs` moved here, under other names if they clash."""
        for suffix in _names(""):
            schema = generate(ref_template=f"#/$defs/{placeholder}{suffix}")
            own = {f"{name}{suffix}": each for name, each in schema.pop("$defs", {}).items()}
            if all(self._definitions.get(name, each) == each for name, each in own.items()):
                break
        self._definitions |= own
        return schema


def _suits_msgspec(hint: Any, metadata: Iterable[Any]) -> bool:
    if is_pydantic_type(hint) or not all(isinstance(item, msgspec.Meta) for item in metadata):
        return False
    # msgspec would not pass a docstring's descriptions of fields on.
    names = [field.name for field in fields_of(hint) or ()]
    return not (names and split_docstring(_docstring(get_origin(hint) or hint), names)[1])


def _read(hint: Any, value: Any) -> Any:
    try:
        return msgspec.convert(value, hint, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        text, _, path = str(error).partition(" - at `$")
        raise MismatchError([(path.removesuffix("`"), text)]) from None


def _read_all(items: Iterable[tuple[str | int, Read, Any]]) -> list[Any]:
    """Read each value, and report every one that is wrong, so that one more try can do."""
    values, problems = [], []
    for step, read, value in items:
        try:
            values.append(read(value))
        except MismatchError as error:
            problems += [(path_of([step]) + path, text) for path, text in error.problems]
    if problems:
        raise MismatchError(problems)
    return values


def _within(limits: Iterable[Limit], value: Any) -> Any:
    if broken := [limit for limit in limits if not limit.allows(value)]:
        raise MismatchError(("", limit.demand) for limit in broken)
    return value


def _described(schema: Schema, text: str | None) -> Schema:
    both = " ".join(dict.fromkeys(filter(None, (text, schema.get("description")))))
    return {**schema, "description": both} if both else dict(schema)


def _as_default(default: Any) -> Any:
    """Raises `UnsendableError` for the marker of a default that a factory makes."""
    if repr(default) in ("<factory>", "NOTHING"):
        raise UnsendableError
    return to_json(default)


def _docstring(cls: type) -> str:
    """What the author wrote, and not the signature that a dataclass gets in its place."""
    text = inspect.cleandoc(cls.__doc__ or "")
    is_made = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    return "" if is_made and text.startswith(f"{cls.__name__}(") else text


def _names(name: str) -> Iterable[str]:
    return (f"{name}{number if number > 1 else ''}" for number in count(1))
