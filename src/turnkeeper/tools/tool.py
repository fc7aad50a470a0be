"""What a tool is: a name, a description, a JSON Schema, and a function to call.

Checking a call's arguments (`Tool.arguments_of`) and running it (`Tool.run`) are separate steps, so
that a hook or a person can decide in between.
"""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, TypedDict, Unpack

import msgspec
import trio

from turnkeeper import jsontext
from turnkeeper.errors import ConfigError, ToolError
from turnkeeper.models.model import ToolSpec
from turnkeeper.runs import waits
from turnkeeper.tools.approval import Approval, check_approval
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.keywords import by_keywords, for_schema
from turnkeeper.tools.results import ToolResult, UnsendableError, as_result
from turnkeeper.tools.schemas import MismatchError, NotUnderstoodError, Schema, checker
from turnkeeper.tools.user_code import call_function, exits_contained, root_of
from turnkeeper.transcript.messages import ToolCall
from turnkeeper.transcript.tokens import estimate_tokens

logger = logging.getLogger(__name__)

Arguments = dict[str, Any]
Call = Callable[[Arguments, ToolContext], Any]

VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Options(TypedDict, total=False):
    """The keywords of every way to make a tool. `turnkeeper.tool` has their meanings."""

    timeout_seconds: float
    parallel: bool
    approval: Approval
    deferred: bool
    idempotent: bool
    expires_seconds: float


class ToolOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How the runtime treats a tool's calls."""

    timeout_seconds: float = 600
    parallel: bool = False
    """Whether its calls may run at the same time as others of the same step that may."""
    approval: Any = False
    """An `Approval`: whose approval a call waits for."""
    deferred: bool = False
    """Whether the function only starts a job, whose result comes through `Waits.resolve`."""
    idempotent: bool = False
    """Whether a call that a crash interrupted runs again, with the same `context.call_id`."""
    expires_seconds: Annotated[float, msgspec.Meta(gt=0, le=10**9)] = waits.DEFAULT_SECONDS
    """How long an approval or a deferred result is waited for."""


class Tool:
    """Something that a model may call. `turnkeeper.tool` makes one of a typed function.

    Args:
        name: Up to 64 letters, digits, `_` or `-`.
        description: What the model is told that the tool does.
        schema: The JSON Schema of its arguments, which are an object.
        call: A function, async or not, of the checked arguments and a `ToolContext`.
        check: Takes the model's arguments in place of a check against `schema`, and returns those
            for `call` or raises `ToolError`.
        timeout_seconds: After this long a call is cancelled. The default is 600.
        parallel: Whether calls may run at the same time as others that may.
        approval: `True` if a call waits for an operator's approval, `"user"` if for its sender's,
            or a function of some of the arguments, and of `context`, that returns one of those.
        deferred: Whether the function only starts a job, which then resolves `context.wait_id`.
        idempotent: Whether a call that a crash interrupted may run again.
        expires_seconds: How long an approval or a result is waited for. The default is 7 days.

    Raises:
        ConfigError: The name, the schema or an option is not valid.
    """

    def __init__(
        self,
        name: str,
        description: str,
        schema: Mapping[str, Any],
        call: Call,
        *,
        check: Callable[[Arguments], Arguments] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not (isinstance(name, str) and VALID_NAME.fullmatch(name)):
            raise ConfigError(f"Tool name {name!r}: use up to 64 letters, digits, _ or -.")
        if name == waits.OUTCOME_TOOL:
            raise ConfigError(f"The tool name {name!r} is reserved for the outcomes of waits.")
        try:
            self.options = msgspec.convert(options, ToolOptions)
            self.spec = ToolSpec(name, msgspec.convert(description, str), _as_object(schema))
            self._check = check or checker(self.schema)
            check_approval(self.options.approval, self.schema)
        except (msgspec.ValidationError, NotUnderstoodError, TypeError) as error:
            raise ConfigError(f"Tool {name}: {error}.") from None
        self.name, self.call = name, call
        self.function: Callable[..., Any] = call
        """The function that the tool was made of."""
        self.tokens = estimate_tokens(jsontext.encode(self.spec).decode())

    @staticmethod
    def from_schema(
        name: str,
        description: str,
        schema: Mapping[str, Any],
        function: Callable[..., Any],
        **options: Unpack[Options],
    ) -> "Tool":
        """Return a tool whose arguments are checked against `schema`, then passed as keywords.

        Args:
            name: Up to 64 letters, digits, `_` or `-`.
            description: What the model is told that the tool does.
            schema: The JSON Schema of its arguments, which are an object.
            function: It may be async, and may have a parameter annotated `ToolContext`. It gets an
                argument that the schema does not name only if the schema says that there are such.
            **options: As for `turnkeeper.tool`.

        Raises:
            ConfigError: The schema is not valid, or `function` does not take what it describes.
        """
        tool = Tool(name, description, schema, function, **options)
        try:
            context_name, is_passed = for_schema(function, tool.schema)
        except NotUnderstoodError as error:
            raise ConfigError(f"Tool {name}: {error}.") from None
        check = tool._check
        tool._check = lambda given: {k: each for k, each in check(given).items() if is_passed(k)}
        return tool.with_call(by_keywords(function, context_name))

    @property
    def description(self) -> str:
        """What the model is told that the tool does."""
        return self.spec.description

    @property
    def schema(self) -> Schema:
        """The JSON Schema of its arguments."""
        return self.spec.parameters

    def with_call(self, call: Call) -> Self:
        """The same tool over another function. This is far quicker than making a tool."""
        tool = object.__new__(type(self))  # `copy.copy` takes five times as long.
        tool.__dict__.update(self.__dict__, call=call)
        return tool

    def adapted(self, adapt: Callable[[Any], Any]) -> Self:
        """The same tool, with each function of the program's passed through `adapt`."""
        tool = self.with_call(adapt(self.call))
        if callable(approval := self.options.approval):
            tool.options = msgspec.structs.replace(self.options, approval=adapt(approval))
        return tool

    def arguments_of(self, call: ToolCall) -> Arguments:
        """The checked arguments of a model's call. Raises `ToolError` with what to tell it."""
        if call.malformed_arguments is not None:
            raise ToolError("Not run: the arguments were not a JSON object.")
        try:
            with exits_contained():
                # A copy, so that a tool which changes its arguments does not change the transcript.
                arguments: Arguments = self._check(msgspec.to_builtins(call.arguments))
        except (MismatchError, ToolError) as error:
            raise ToolError(f"Not run: invalid arguments. {error}") from None
        except Exception as error:  # A validator of the program's own is broken.
            logger.warning("Checking the arguments of tool %s failed", self.name, exc_info=True)
            kind = type(root_of(error)).__name__
            raise ToolError(f"Not run: checking the arguments failed with {kind}.") from None
        return arguments

    async def run(self, arguments: Arguments, context: ToolContext) -> ToolResult:
        """Call the function with checked arguments. Any failure is a result; an abort is not."""
        seconds = self.options.timeout_seconds
        try:
            with trio.move_on_after(seconds):
                return as_result(await call_function(self.call, arguments, context))
        except Exception as error:
            if isinstance(cause := root_of(error), ToolError):
                return ToolResult.failure(str(cause))
            logger.warning("Tool %s failed in %s", self.name, context.session_key, exc_info=True)
            if isinstance(cause, UnsendableError):
                return ToolResult.failure(f"The tool ran, but its result cannot be sent: {cause}.")
            # The exception's text may hold a query or a secret.
            kind = type(cause).__name__
            return ToolResult.failure(f"The tool failed with {kind}. It may have taken effect.")
        return ToolResult.failure(f"Timed out after {seconds:g} s. It may have taken effect.")

    async def answer(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Check a model's call and run it, with no hook in between."""
        try:
            arguments = self.arguments_of(call)
        except ToolError as error:
            return ToolResult.failure(str(error))
        return await self.run(arguments, context)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def _as_object(schema: Mapping[str, Any]) -> Schema:
    plain = msgspec.json.decode(jsontext.encode(dict(schema)))
    if plain.get("type", "object") != "object":
        raise NotUnderstoodError('its arguments are an object, so its schema\'s type is "object"')
    return {"type": "object", "properties": {}, **plain}
