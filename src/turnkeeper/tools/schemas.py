"""Checking what a model wrote against a JSON Schema."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec

from turnkeeper import jsontext

Schema = dict[str, Any]

MAX_PROBLEMS = 10
_MAX_PROBLEM_CHARS = 300
_ANY_JSON = msgspec.json.Decoder()


class MismatchError(Exception):
    """A value does not fit its type or schema. The message is written for the model.

    Each of `problems` is a path into the value, such as `.to.street`, and what is wrong there.
    """

    def __init__(self, problems: Iterable[tuple[str, str]]) -> None:
        self.problems = list(islice(problems, MAX_PROBLEMS))
        lines = [(path, text[:_MAX_PROBLEM_CHARS]) for path, text in self.problems]
        super().__init__("; ".join(f"{text} - at `${at}`" if at else text for at, text in lines))


class NotUnderstoodError(Exception):
    """A type, constraint or schema could not be enforced. The message names it."""


def path_of(steps: Iterable[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


def checker(schema: Schema) -> Callable[[Any], Any]:
    """A function that returns a value which fits `schema`, and else raises `MismatchError`.

    Raises `NotUnderstoodError` if `schema` is not valid, or refers to anything outside itself.
    """
    import jsonschema  # Slow to import, and typed functions never need it.
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise NotUnderstoodError(f"{error.message} - at `{error.json_path}`") from None
    for reference in _references(schema):
        if _target(reference, schema) is None:
            raise NotUnderstoodError(f"the reference {reference!r} is not to a part of the schema")
    formats = jsonschema.FormatChecker()
    formats.checks("date-time", msgspec.ValidationError)(_is_datetime)
    validator = kind(schema, registry=Registry(), format_checker=formats)  # It fetches nothing.

    def check(value: Any) -> Any:
        value = unquoted(value, schema)
        if errors := list(islice(validator.iter_errors(value), MAX_PROBLEMS)):
            raise MismatchError((path_of(each.absolute_path), each.message) for each in errors)
        return value

    return check


def unquoted(value: Any, schema: Schema, root: Schema | None = None) -> Any:
    """`value`, with each list or object that was sent as JSON text read, as small models do it.

    Text stays text wherever the schema allows text.
    """
    if not isinstance(value, str | list | dict):
        return value
    root = root or schema
    options = list(alternatives(schema, root))
    if isinstance(value, str):
        allowed = types_of(options)
        if "string" in allowed or not allowed & {"array", "object"}:
            return value
        try:
            parsed = jsontext.decode(value.encode(errors="replace"), _ANY_JSON)
        except msgspec.DecodeError:
            return value
        return unquoted(parsed, schema, root) if isinstance(parsed, list | dict) else value
    if isinstance(value, list):
        return [unquoted(item, _inner(options, at), root) for at, item in enumerate(value)]
    return {key: unquoted(item, _inner(options, key), root) for key, item in value.items()}


def rooted(schema: Schema) -> Schema:
    """`schema` with the definition that it only refers to, as for a class, written at its top."""
    if not isinstance(target := _target(schema.get("$ref", ""), schema), dict):
        return schema
    top = {**target, **{key: each for key, each in schema.items() if key != "$ref"}}
    used = set(_references(top))
    kept = {name: each for name, each in top.pop("$defs", {}).items() if f"#/$defs/{name}" in used}
    return {**top, "$defs": kept} if kept else top


def alternatives(schema: Any, root: Schema, seen: frozenset[str] = frozenset()) -> Iterator[Schema]:
    """The schemas that `schema` stands for, through its references and unions."""
    if not isinstance(schema, dict):
        return
    inner = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    if (reference := schema.get("$ref")) and reference not in seen:
        inner.append(_target(reference, root))
        seen |= {reference}
    if "type" in schema or not (inner or reference):
        yield schema
    for each in inner:
        yield from alternatives(each, root, seen)


def types_of(options: Iterable[Schema]) -> set[str]:
    """The JSON types that these allow. One that names none allows them all."""
    every = ["string", "number", "integer", "boolean", "array", "object", "null"]
    named = (option.get("type", every) for option in options)
    return {name for names in named for name in ([names] if isinstance(names, str) else names)}


def _inner(options: Iterable[Schema], step: str | int) -> Schema:
    """The schema of an item or a property, in whichever of `options` has one."""
    found = []
    for option in options:
        if isinstance(step, str):
            found.append(option.get("properties", {}).get(step, option.get("additionalProperties")))
        elif step < len(leading := option.get("prefixItems", ())):
            found.append(leading[step])
        else:
            found.append(option.get("items"))
    return {"anyOf": found}


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(reference := node.get("$ref"), str):
            yield reference
        node = [node[key] for key in node if key not in ("const", "default", "enum", "examples")]
    if isinstance(node, list):
        for item in node:
            yield from _references(item)


def _target(reference: str, root: Schema) -> Any:
    """What a reference such as `#/$defs/Address` points to, or `None`."""
    start, *steps = reference.split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        members = (
            {str(at): item for at, item in enumerate(node)} if isinstance(node, list) else node
        )
        key = step.replace("~1", "/").replace("~0", "~")
        node = members.get(key) if isinstance(members, Mapping) else None
    return node


def _is_datetime(value: object) -> bool:
    return not isinstance(value, str) or bool(msgspec.convert(value, datetime))
