"""Passing a call's arguments to a function as keywords, and its context where that is wanted."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import UnionType
from typing import Any, Union, get_args, get_origin

from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.hints import hint_of, unwrapped
from turnkeeper.tools.schemas import NotUnderstoodError, Schema, alternatives
from turnkeeper.tools.user_code import is_async


def by_keywords(
    function: Callable[..., Any], context_name: str | None
) -> Callable[[dict[str, Any], ToolContext], Any]:
    """`function` as a tool's `call`, which is async if `function` is."""

    def call(arguments: dict[str, Any], context: ToolContext) -> Any:
        return function(**(arguments | {context_name: context} if context_name else arguments))

    async def call_async(arguments: dict[str, Any], context: ToolContext) -> Any:
        return await call(arguments, context)

    return call_async if is_async(function) else call


def is_context(hint: Any) -> bool:
    hint, _ = unwrapped(hint)
    is_union = get_origin(hint) in (Union, UnionType)
    return hint is ToolContext or (is_union and ToolContext in get_args(hint))


def for_schema(
    function: Callable[..., Any], schema: Schema
) -> tuple[str | None, Callable[[str], bool]]:
    """The name of `function`'s context parameter, and a test of which arguments it is passed.

    A model can add any key to its arguments, and must not reach a parameter that way.
    Raises `NotUnderstoodError` if a call that fits `schema` could not be passed to `function`.
    """
    options = list(alternatives(schema, schema))
    named = {key for option in options for key in option.get("properties", ())}
    named |= {key for option in options for key in option.get("required", ())}
    is_open = any(
        each.get("additionalProperties") or "patternProperties" in each for each in options
    )
    signature, context_name = inspect.signature(function), None
    for parameter in signature.parameters.values():
        with suppress(NotUnderstoodError):  # Only the context's annotation matters here.
            context_name = (
                parameter.name if is_context(hint_of(parameter, function)) else context_name
            )
    try:
        signature.bind(**dict.fromkeys([*named, *filter(None, [context_name])]))
    except TypeError as error:
        raise NotUnderstoodError(f"its function does not fit its schema: {error}") from None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    takes_others = takes_any and (is_open or not named)
    return (
        context_name,
        lambda key: key in named or (takes_others and key not in signature.parameters),
    )
