"""Users' own summarisers, and hooks around a compaction, a model call or a tool call."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Unpack, get_args

import msgspec
import trio

from turnkeeper import jsontext
from turnkeeper.errors import CompactionError, ConfigError
from turnkeeper.plugins.installed import installed_plugins
from turnkeeper.runs.usage import Grouping, UsageFilters, UsageReport
from turnkeeper.tools.results import ToolResult
from turnkeeper.tools.user_code import call_function
from turnkeeper.transcript.messages import Message, Sender, Usage

logger = logging.getLogger(__name__)

OBSERVER_TIMEOUT_SECONDS = 30

HookName = Literal[
    "session_before_compact",
    "before_compaction",
    "after_compaction",
    "before_model_call",
    "after_model_call",
    "before_tool_call",
    "after_tool_call",
]
Reason = Literal["manual", "threshold", "overflow", "bytes"]
Purpose = Literal["reply", "summary", "flush"]


class CompactionRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What providers, `session_before_compact` and `before_compaction` are given."""

    session_key: str
    reason: Reason
    messages: Sequence[Message]
    """All that is about to leave the context, but for `previous_summary`."""
    previous_summary: str | None
    instructions: str
    """What the built-in summariser is told of language, identifiers and focus."""
    identifier_policy: Literal["strict", "off", "custom"]
    identifier_instructions: str | None
    max_tokens: int
    """How long the summary should be at most."""
    tokens_before: int
    first_kept_entry_id: str | None


class CompactionResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `after_compaction` is given, once the summary is stored."""

    session_key: str
    reason: Reason
    summary: str
    tokens_before: int
    tokens_after: int
    first_kept_entry_id: str | None


class CancelCompaction(msgspec.Struct, frozen=True):
    """Return this from `session_before_compact` to leave the context as it is."""

    reason: str = "no reason given"


class ModelCall(msgspec.Struct, frozen=True, kw_only=True):
    """What `before_model_call` is given, for each attempt."""

    session_key: str
    run_id: str
    sender: Sender | None
    metadata: Mapping[str, Any]
    model: str
    purpose: Purpose
    estimated_tokens: int
    billed_to: str = ""
    """The sender's name in the usage ledger: an id, or `channel:id`. Empty for the operator."""


class ModelCallResult(ModelCall, frozen=True, kw_only=True):
    """What `after_model_call` is given, for each attempt that was answered."""

    usage: Usage
    """Tokens, and their cost at the config's prices."""


class ToolUse(msgspec.Struct, frozen=True, kw_only=True):
    """What `before_tool_call` is given, for each call whose arguments passed their check."""

    session_key: str
    agent_id: str
    run_id: str
    sender: Sender | None
    metadata: Mapping[str, Any]
    call_id: str
    """The tool's `context.call_id`."""
    tool: str
    arguments: Mapping[str, Any]
    """As the tool gets them: checked, and of its parameters' types."""


class ToolUseResult(ToolUse, frozen=True, kw_only=True):
    """What `after_tool_call` is given, for each call that began."""

    result: ToolResult | None
    """What the model is told. `None` if the call was cancelled, and may have taken effect."""
    seconds: float


class RefuseCall(msgspec.Struct, frozen=True):
    """Return this from `before_model_call` or `before_tool_call` to keep the call from being made.

    For a model, the next one of the chain is asked for. For a tool, the model is told `reason`.
    """

    reason: str = "no reason given"


HookEvent = CompactionRequest | CompactionResult | ModelCall | ToolUse
CompactionProvider = Callable[[CompactionRequest], str | Awaitable[str | None] | None]


class Plugins:
    """What plugins register with. Their functions may be async or not, and may fail."""

    def __init__(self) -> None:
        self.adapt: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] = lambda given: given
        """Wraps each function as it is registered. The bridge sets it, to run them on asyncio."""
        self.read_usage: Callable[[Grouping | None, UsageFilters], Awaitable[UsageReport]]
        """Set by the runtime, before it calls any hook."""
        self.on_runtime_loop: Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]] = _here
        """Awaits a function of the runtime's for a hook. The bridge sets it too."""
        self._providers: dict[str, CompactionProvider] = {}
        self._hooks: dict[str, list[Callable[[Any], Any]]] = {
            name: [] for name in get_args(HookName)
        }

    def register_compaction_provider(self, id: str, provider: CompactionProvider) -> None:  # noqa: A002
        """Offer a summariser.

        Args:
            id: The name by which `compaction.provider` selects it.
            provider: A function of a `CompactionRequest` that returns the summary.

        Raises:
            ConfigError: The name is taken, or `provider` is not a function.
        """
        if id in self._providers:
            raise ConfigError(f"Two plugins register the compaction provider {id!r}.")
        if not callable(provider):
            raise ConfigError(f"The compaction provider {id!r} must be a function.")
        self._providers[id] = self.adapt(provider)

    def on(self, hook_name: HookName, function: Callable[[Any], Any]) -> None:
        """Register a hook. It is called after those that were registered before it.

        Args:
            hook_name: When it is called.
            function: A function of one argument, such as a `ModelCall` or a `ToolUse`.

        Raises:
            ConfigError: There is no such hook, or `function` is not a function.
        """
        if hook_name not in self._hooks:
            raise ConfigError(f"Unknown hook {hook_name!r}; there are {', '.join(self._hooks)}.")
        if not callable(function):
            raise ConfigError(f"The {hook_name} hook must be a function.")
        self._hooks[hook_name].append(self.adapt(function))

    async def usage(
        self, by: Grouping | None = None, **filters: Unpack[UsageFilters]
    ) -> UsageReport:
        """Return what `Runtime.usage` does for `by` and `filters`. It is for an async hook."""
        report: UsageReport = await self.on_runtime_loop(lambda: self.read_usage(by, filters))
        return report

    async def before_compaction(self, request: CompactionRequest, seconds: float) -> str | None:
        """The first summary that a hook supplies. Raises `CompactionError` if one cancels."""
        summary = None
        for function in self._hooks["session_before_compact"]:
            answer = await _call(function, request, seconds)
            if isinstance(answer, CancelCompaction):
                raise CompactionError(f"A plugin cancelled the compaction: {answer.reason}")
            summary = summary or _as_summary(answer)
        await self._notify("before_compaction", request)
        return summary

    async def ask_provider(
        self, name: str | None, request: CompactionRequest, seconds: float
    ) -> str | None:
        """The summary of the provider `name`, if there is one and it gives one."""
        if not name:
            return None
        if name not in self._providers:
            logger.warning("No plugin registers the compaction provider %r", name)
            return None
        return _as_summary(await _call(self._providers[name], request, seconds))

    async def after_compaction(self, result: CompactionResult) -> None:
        """Tell the `after_compaction` hooks of `result`. Their errors are only logged."""
        await self._notify("after_compaction", result)

    @property
    def watches_model_calls(self) -> bool:
        """Whether any hook is registered for model calls."""
        return bool(self._hooks["before_model_call"] or self._hooks["after_model_call"])

    async def before_model_call(self, call: ModelCall) -> str | None:
        """Why the call is refused, if it is."""
        return await self._ask_guards("before_model_call", call)

    async def after_model_call(self, result: ModelCallResult) -> None:
        """Tell the `after_model_call` hooks of `result`. Their errors are only logged."""
        await self._notify("after_model_call", result)

    @property
    def watches_tool_calls(self) -> bool:
        """Whether any hook is registered for tool calls."""
        return bool(self._hooks["before_tool_call"] or self._hooks["after_tool_call"])

    async def before_tool_call(self, use: ToolUse) -> str | None:
        """Why the call is refused, if it is."""
        return await self._ask_guards("before_tool_call", use)

    async def after_tool_call(self, result: ToolUseResult) -> None:
        """Tell the `after_tool_call` hooks of `result`. Their errors are only logged."""
        await self._notify("after_tool_call", result)

    async def _ask_guards(self, hook_name: HookName, event: HookEvent) -> str | None:
        """A guard that breaks or is late refuses, as it may guard a budget or a permission."""
        broken = RefuseCall(f"a {hook_name} hook failed; see the log")
        for function in self._hooks[hook_name]:
            answer = await _call(function, event, OBSERVER_TIMEOUT_SECONDS, broken)
            if isinstance(answer, RefuseCall):
                return answer.reason or RefuseCall().reason
        return None

    async def _notify(self, hook_name: HookName, event: HookEvent) -> None:
        for function in self._hooks[hook_name]:
            await _call(function, event, OBSERVER_TIMEOUT_SECONDS)


Plugin = Callable[[Plugins], None]


def load_plugins(in_code: Iterable[Plugin] = ()) -> Plugins:
    """Run the plugins passed in code, then the installed ones, skipping any that break."""
    plugins = Plugins()
    given = list(in_code)
    for plugin in given:
        _register(plugin, plugins)
    for entry_point in installed_plugins():
        try:
            if (plugin := entry_point.load()) not in given:
                _register(plugin, plugins)
        except Exception:
            logger.exception("The installed plugin %r could not be loaded", entry_point.name)
    return plugins


async def _here(function: Callable[[], Awaitable[object]]) -> object:
    return await function()


def _register(plugin: Plugin, plugins: Plugins) -> None:
    if not callable(plugin) or inspect.iscoroutinefunction(plugin):
        raise ConfigError(f"A plugin is a plain function that takes `api`, and {plugin!r} is not.")
    plugin(plugins)


async def _call(
    function: Callable[[Any], Any],
    event: HookEvent,
    timeout_seconds: float,
    otherwise: object = None,
) -> object:
    """The function's answer, or `otherwise` if it fails or is late. An abort passes through."""
    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        with trio.move_on_after(timeout_seconds):
            return await call_function(function, event)
        logger.warning("Plugin %s took over %g s in %s", name, timeout_seconds, event.session_key)
    except Exception:
        logger.warning("Plugin %s failed in %s", name, event.session_key, exc_info=True)
    return otherwise


def _as_summary(answer: object) -> str | None:
    return jsontext.well_formed(answer).strip() or None if isinstance(answer, str) else None
