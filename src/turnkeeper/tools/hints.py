"""Taking type annotations apart: what is inside one, and the fields of a function or class."""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NotRequired, Required, TypeVar, get_args, get_origin

import msgspec

from turnkeeper.tools.constraints import is_pydantic_field
from turnkeeper.tools.schemas import NotUnderstoodError

NO_DEFAULT: Any = inspect.Parameter.empty


class Field(msgspec.Struct, frozen=True):
    """A parameter of a function, or a field of a class."""

    name: str
    key: str
    """Its name in JSON."""
    hint: Any
    required: bool
    default: Any = NO_DEFAULT
    make_default: Callable[[], Any] | None = None
    """Set where leaving the argument out would not do, as for `x: int = pydantic.Field(1)`."""


def parameters_of(function: Callable[..., Any]) -> list[Field]:
    """Raises `NotUnderstoodError`, naming the parameter."""
    bound = function.keywords if isinstance(function, partial) else {}
    fields = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise NotUnderstoodError(f"parameter {name!r} must be passable by name")
        if name in bound:
            continue
        if parameter.annotation is parameter.empty:
            raise NotUnderstoodError(f"parameter {name!r} needs a type annotation")
        fields.append(_field(name, name, hint_of(parameter, function), parameter.default))
    return fields


def hint_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """A parameter's annotation, evaluated if it is text. Raises `NotUnderstoodError`."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    names = getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
    alone = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(alone, names, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise NotUnderstoodError(f"parameter {parameter.name!r}: {error}") from None


def fields_of(hint: Any) -> list[Field] | None:
    """Those of a dataclass, `TypedDict`, `NamedTuple`, attrs class or struct, and else `None`."""
    cls = get_origin(hint) or hint
    marks = ("__required_keys__", "_field_defaults", "__attrs_attrs__", "__struct_fields__")
    if not isinstance(cls, type) or not (
        dataclasses.is_dataclass(cls) or any(hasattr(cls, mark) for mark in marks)
    ):
        return None
    try:
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except NameError as error:
        raise NotUnderstoodError(f"in {cls.__name__}, {error}") from None
    variables = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    hints = {name: _filled_in(each, variables) for name, each in hints.items()}
    if hasattr(cls, "__required_keys__"):
        return [_key(name, each, name in cls.__required_keys__) for name, each in hints.items()]
    keys = {}
    if issubclass(cls, msgspec.Struct):
        keys = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
    return [
        _field(name, keys.get(name, name), hints.get(name, Any), parameter.default)
        for name, parameter in inspect.signature(cls).parameters.items()
    ]


def unwrapped(hint: Any) -> tuple[Any, list[Any]]:
    """The type behind any `Annotated`, `NewType` and alias, and the metadata, innermost first."""
    metadata: list[Any] = []
    while True:
        origin = get_origin(hint)
        if origin is Annotated:
            hint, metadata = hint.__origin__, [*hint.__metadata__, *metadata]
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        elif isinstance(hint, TypeVar):
            hint = hint.__bound__ or Any
        elif type(alias := origin or hint).__name__ == "TypeAliasType" and not is_pydantic_type(
            alias
        ):
            variables = dict(zip(alias.__type_params__, get_args(hint), strict=False))
            hint = _filled_in(alias.__value__, variables)
        else:
            return hint, metadata


def is_pydantic_type(hint: Any) -> bool:
    cls = get_origin(hint) or hint
    marks = ("__get_pydantic_core_schema__", "__pydantic_validator__")
    is_its_own = str(getattr(cls, "__module__", "")).startswith("pydantic.")  # Such as `JsonValue`.
    return is_its_own or any(hasattr(cls, mark) for mark in marks)


def walk(hint: Any, seen: list[Any] | None = None) -> Iterator[tuple[Any, list[Any]]]:
    """`hint` and every type inside it, each with its metadata."""
    seen = [] if seen is None else seen
    hint, metadata = unwrapped(hint)
    yield hint, metadata
    if get_origin(hint) is Literal or any(hint is each for each in seen):
        return
    seen.append(hint)
    if isinstance(own := getattr(hint, "__pydantic_fields__", None), dict):
        inner = [Annotated[field.annotation, field, *field.metadata] for field in own.values()]
    else:
        inner = [*get_args(hint), *(field.hint for field in fields_of(hint) or ())]
    for each in inner:
        yield from walk(each, seen)


def _field(name: str, key: str, hint: Any, default: Any) -> Field:
    """Pydantic's `Field()` may stand in the annotation or as the default, and give a default."""
    if is_pydantic_field(default):
        hint, default = Annotated[hint, default], NO_DEFAULT
    make_default = None
    for info in filter(is_pydantic_field, unwrapped(hint)[1]):
        key = info.validation_alias if isinstance(info.validation_alias, str) else key
        if not info.is_required():
            make_default = partial(info.get_default, call_default_factory=True)
            default = default if info.default_factory else info.default
    return Field(name, key, hint, default is NO_DEFAULT and not make_default, default, make_default)


def _key(name: str, hint: Any, required: bool) -> Field:
    """A key of a `TypedDict`, whose `__required_keys__` misses a wrapper in quotes."""
    hint, metadata = unwrapped(hint)
    while (origin := get_origin(hint)) in (Required, NotRequired) or "ReadOnly" in repr(origin):
        required = origin is Required or (required and origin is not NotRequired)
        hint = get_args(hint)[0]
    return Field(name, name, Annotated[hint, *metadata] if metadata else hint, required)


def _filled_in(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if variables and get_origin(hint) and (free := getattr(hint, "__parameters__", ())):
        return hint[tuple(variables.get(each, each) for each in free)]
    return hint
