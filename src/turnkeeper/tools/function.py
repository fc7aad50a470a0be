"""Typed Python functions as tools."""

import inspect
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from turnkeeper.errors import ConfigError
from turnkeeper.tools.docstrings import split_docstring
from turnkeeper.tools.hints import NO_DEFAULT, parameters_of
from turnkeeper.tools.keywords import by_keywords, is_context
from turnkeeper.tools.schemas import NotUnderstoodError
from turnkeeper.tools.shapes import shape_of_parameters
from turnkeeper.tools.tool import Arguments, Options, Tool

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A tool that `tool` made of a typed function. Calling it calls the function."""

    def __init__(
        self, function: Callable[P, R], name: str | None = None, **options: Unpack[Options]
    ) -> None:
        if not callable(function):
            raise ConfigError(f"A tool is a function or a Tool, and {function!r} is neither.")
        inner = function.func if isinstance(function, partial) else function
        name = name or getattr(inner, "__name__", type(inner).__name__)
        try:
            if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
                raise NotUnderstoodError("it must return its result, and not yield it")
            parameters = parameters_of(function)
            names = [each.name for each in parameters]
            description, descriptions = split_docstring(inspect.getdoc(inner) or "", names)
            fields = [each for each in parameters if not is_context(each.hint)]
            shape = shape_of_parameters(fields, descriptions)
        except NotUnderstoodError as error:
            raise ConfigError(f"Tool {name}: {error}.") from None
        defaults = {each.name: each.default for each in fields if each.default is not NO_DEFAULT}

        def check(arguments: Arguments) -> Arguments:
            return {key: _fresh(each) for key, each in defaults.items()} | dict(
                shape.read(arguments)
            )

        context_name = next((each.name for each in parameters if is_context(each.hint)), None)
        call = by_keywords(function, context_name)
        super().__init__(str(name), description, shape.schema, call, check=check, **options)
        self.function = self.__wrapped__ = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)


@overload
def tool(function: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, **options: Unpack[Options]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of a function. Its docstring and annotations are what the model is told.

    The annotations are enforced before each call. A parameter annotated `ToolContext` is filled in
    by the runtime. A function that is not async runs in a thread.

    Args:
        function: The function, when this is used as a bare decorator.
        **options: Any of the following.
        name: What the model calls it. The default is the function's name.
        timeout_seconds: After this long a call is cancelled. The default is 600.
        parallel: Whether calls may run at the same time as others that may.
        approval: `True` if a call waits for an operator's approval, `"user"` if for its sender's,
            or a function of some of the arguments, and of `context`, that returns one of those.
        deferred: Whether the function only starts a job, which then resolves `context.wait_id`.
        idempotent: Whether a call that a crash interrupted may run again.
        expires_seconds: How long an approval or a result is waited for. The default is 7 days.

    Returns:
        A `Tool` that can still be called as the function was.

    Raises:
        ConfigError: A parameter has a type or a constraint that could not be enforced.
    """
    return FunctionTool(function, **options) if function else partial(FunctionTool, **options)


def _fresh(default: Any) -> Any:
    """A default such as `[]` must not carry one session's values into another's call."""
    return copy(default) if isinstance(default, list | dict | set) else default
