"""The program's tools, and which of them a run is offered."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any

from turnkeeper.errors import ConfigError
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.function import FunctionTool
from turnkeeper.tools.mcp.servers import Servers
from turnkeeper.tools.subagent import Subagent
from turnkeeper.tools.tool import Options, Tool
from turnkeeper.tools.user_code import call_function

ToolLike = Tool | Callable[..., Any] | object
"""A `Tool`, a typed function, or any object with `name`, `description`, `schema` and `call`."""
Tools = Iterable[ToolLike] | Callable[[ToolContext], Iterable[ToolLike] | Awaitable[Any]]
"""The same tools for every run, or a function that chooses them for each."""

_PROTOCOL = ("name", "description", "schema", "call")


class Toolbox:
    """The tools that a runtime was given, and those of its MCP servers.

    Raises `ConfigError` if one of `given` cannot be a tool, or two have the same name.
    """

    def __init__(self, given: Tools = ()) -> None:
        self._choose = chooser_of(given)
        self._fixed = () if self._choose else as_tools(given)
        self.servers = Servers()

    @property
    def is_from_code(self) -> bool:
        """Whether the program gave any tools."""
        return bool(self._choose or self._fixed)

    def check_agents(self, agent_ids: Container[str]) -> None:
        """Raise `ConfigError` if a sub-agent tool names an agent that is not among these."""
        for tool in self._fixed:
            if isinstance(tool, Subagent) and (agent_id := tool.delegate.agent_id) not in agent_ids:
                raise ConfigError(
                    f"Tool {tool.name}: there is no agent {agent_id!r}. Add it to agents.list."
                )

    async def for_run(self, context: ToolContext) -> Sequence[Tool]:
        """The program's own come first, and replace a server's of the same name."""
        own = as_tools(await call_function(self._choose, context)) if self._choose else self._fixed
        await self.servers.wait_for_tools()
        if not (served := self.servers.tools):
            return own
        names = {tool.name for tool in own}
        return [*own, *(tool for tool in served if tool.name not in names)]


def chooser_of(given: Tools) -> Callable[[ToolContext], Any] | None:
    """`given`, if it is a function that chooses tools. Raises `ConfigError` for a lone tool."""
    if isinstance(given, Iterable) or not callable(given):
        return None
    try:
        inspect.signature(given).bind(None)
    except TypeError:
        pass
    else:
        if not isinstance(given, Tool):
            return given
    raise ConfigError("`tools` is a list of tools, or a function from a ToolContext to one.")


def as_tools(given: Any) -> Sequence[Tool]:
    """Raises `ConfigError` if one cannot be a tool, or two have the same name."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigError(f"Expected a list of tools, and got a {type(given).__name__}.")
    tools = [_as_tool(each) for each in given]
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ConfigError(f"{count} tools are named {name!r}.")
    return tools


def _as_tool(given: Any) -> Tool:
    if isinstance(given, Tool):
        return given
    if all(hasattr(given, name) for name in _PROTOCOL):
        options = {
            key: getattr(given, key) for key in Options.__annotations__ if hasattr(given, key)
        }
        return Tool(given.name, given.description, given.schema, given.call, **options)
    is_lasting = isinstance(given, FunctionType) and not given.__closure__
    return _remembered(given) if is_lasting else FunctionTool(given)


@lru_cache(maxsize=1024)
def _remembered(function: FunctionType) -> Tool:
    """A chooser returns the same functions run after run, and reading a signature is slow."""
    return FunctionTool(function)
