"""Typed Python functions as tools."""

import inspect
import logging
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar, overload

import msgspec
import trio

from turnkeeper import jsontext
from turnkeeper.config.schema import ToolPolicy
from turnkeeper.errors import ConfigError
from turnkeeper.models.model import ToolSpec
from turnkeeper.transcript.messages import Sender, ToolCall
from turnkeeper.transcript.tokens import estimate_tokens

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_TIMEOUT_SECONDS = 600
MAX_OUTPUT_CHARS = 4_000_000
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolContext(msgspec.Struct, frozen=True):
    """Who and what a turn is for. The model neither sees nor sets it."""

    session_key: str
    agent_id: str
    run_id: str
    sender: Sender | None = None
    metadata: Mapping[str, Any] = msgspec.field(default_factory=dict)


class ToolResult(msgspec.Struct, frozen=True):
    text: str
    is_error: bool = False


class Tool(Generic[P, R]):
    """A function that a model may call. Calling the tool calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self.name = name or function.__name__
        if not _VALID_NAME.fullmatch(self.name):
            raise ConfigError(f"Tool name {self.name!r}: use up to 64 letters, digits, _ or -.")
        self._function: Callable[..., Any] = function
        self._timeout_seconds = timeout_seconds
        self._context_name, self._arguments = _read_signature(function, self.name)
        self.spec = ToolSpec(self.name, inspect.getdoc(function) or "", _schema(self._arguments))
        self.tokens = estimate_tokens(jsontext.encode(self.spec).decode())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return typing.cast(R, self._function(*args, **kwargs))

    async def answer(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run the function for a model. Whatever goes wrong is a result; an abort is not."""
        if call.malformed_arguments is not None:
            return ToolResult("Not run: the arguments were not a JSON object.", is_error=True)
        try:
            parsed = msgspec.convert(call.arguments, self._arguments, strict=False)
        except msgspec.ValidationError as error:
            return ToolResult(f"Not run: invalid arguments. {error}", is_error=True)
        arguments = msgspec.structs.asdict(parsed)
        if self._context_name:
            arguments[self._context_name] = context
        try:
            with trio.move_on_after(self._timeout_seconds):
                return ToolResult(_as_text(await call_function(self._function, **arguments)))
        except Exception as error:
            logger.warning("Tool %s failed in %s", self.name, context.session_key, exc_info=True)
            return ToolResult(_as_text(f"{type(error).__name__}: {error}"), is_error=True)
        return ToolResult(
            f"Timed out after {self._timeout_seconds:g} s. It may have taken effect.", is_error=True
        )


AnyTool = Tool[..., Any]


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool of a function: its docstring and annotations are what the model is told.

    A parameter annotated `ToolContext` is filled in by the runtime. A function that is not async
    runs in a thread.
    """
    return Tool(function, **options) if function else partial(Tool, **options)


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, async or not, so that it neither blocks the loop nor an abort."""
    call = partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        await trio.lowlevel.checkpoint_if_cancelled()  # It may act before it first waits.
        return await call()
    # A limiter of its own: slow functions must not use up the threads that the disk needs.
    (result,) = await trio.to_thread.run_sync(  # In a tuple, as trio refuses a bare coroutine.
        lambda: (call(),), abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
    )
    return await result if inspect.isawaitable(result) else result


def permits(policies: Iterable[ToolPolicy], name: str) -> bool:
    def matches(patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)

    return all(
        not matches(policy.deny) and (not policy.allow or matches(policy.allow))
        for policy in policies
    )


def _read_signature(
    function: Callable[..., Any], tool_name: str
) -> tuple[str | None, type[msgspec.Struct]]:
    """The name of the context parameter, and a struct of the model's parameters."""
    hints = typing.get_type_hints(function, include_extras=True)
    context_name = None
    fields: list[Any] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"Tool {tool_name}: parameter {name!r} must be passable by name.")
        if name not in hints:
            raise ConfigError(f"Tool {tool_name}: parameter {name!r} needs a type annotation.")
        if ToolContext in (hints[name], *typing.get_args(hints[name])):
            context_name = name
        elif parameter.default is parameter.empty:
            fields.append((name, hints[name]))
        else:
            fields.append((name, hints[name], parameter.default))
    return context_name, msgspec.defstruct("_Arguments", fields, kw_only=True)


def _schema(arguments: type[msgspec.Struct]) -> dict[str, Any]:
    try:
        definitions = msgspec.json.schema(arguments)["$defs"]
    except TypeError as error:
        raise ConfigError(
            f"A tool's parameter has a type that JSON cannot carry: {error}"
        ) from None
    schema: dict[str, Any] = definitions.pop(arguments.__name__)
    del schema["title"]
    return {**schema, "$defs": definitions} if definitions else schema


def _as_text(value: object) -> str:
    if not isinstance(value, str):
        value = jsontext.encode(msgspec.to_builtins(value, enc_hook=str)).decode()
    if len(value) > MAX_OUTPUT_CHARS:
        value = f"{value[:MAX_OUTPUT_CHARS]}\n[truncated at {MAX_OUTPUT_CHARS} characters]"
    return jsontext.well_formed(value)
