"""Keeping the config's MCP servers connected, and offering their tools.

Invariants:

- Each server has one task, which alone opens and closes its connection. Whatever goes wrong there
  ends the connection, is logged, and is followed by another attempt.
- A server's tools stay on offer while it is down, so that prompts stay cached and the model hears
  why a call failed.
- A call is sent again only if it cannot have reached the server.
- Runs wait for a server's first list of tools only until a deadline counted from the start.
"""

import logging
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING

import trio

from turnkeeper.config.schema import Config, McpServer
from turnkeeper.errors import ConfigError, ToolError
from turnkeeper.models.model import ToolSpec
from turnkeeper.tasks import Answer, open_services
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.results import ToolResult
from turnkeeper.tools.schemas import unquoted
from turnkeeper.tools.tool import Arguments, Tool

if TYPE_CHECKING:
    from turnkeeper.tools.mcp.connection import Connection

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 30
FIRST_LIST_SECONDS = 5
"""How long after the start runs wait for a server's tools, unless it has a `connectTimeout`."""
MIN_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 30
MAX_TIMEOUTS_IN_A_ROW = 3

_MAX_PREFIX_CHARS = 30
_MAX_NAME_CHARS = 64


class Servers:
    """All of a runtime's MCP servers."""

    def __init__(
        self, servers: Sequence["Server"] = (), nursery: trio.Nursery | None = None
    ) -> None:
        self._servers, self._nursery = servers, nursery

    def start(self) -> None:
        """Begin to connect, unless that has been done. It does not wait."""
        nursery, self._nursery = self._nursery, None
        if nursery:
            for server in self._servers:
                nursery.start_soon(server.supervise, name=f"MCP server {server.name}")

    @property
    def tools(self) -> list[Tool]:
        """Those known so far, sorted by name."""
        return [tool for server in self._servers for tool in server.tools]

    async def wait_for_tools(self) -> None:
        """Give servers that are still starting a bounded time to list their tools."""
        self.start()
        for server in self._servers:
            await server.wait_for_tools()


@asynccontextmanager
async def open_servers(config: Config) -> AsyncIterator[Servers]:
    """The config's servers, which run from their `start` until the block ends."""
    settings = config.mcp.servers
    if settings and not find_spec("mcp"):
        names = ", ".join(settings)
        logger.error("The MCP servers %s are left out: install turnkeeper[mcp].", names)
        settings = {}
    if not settings:
        yield Servers()
        return
    servers: dict[str, Server] = {}
    for name in sorted(settings):
        prefix = _free_name(name, _MAX_PREFIX_CHARS, servers)
        servers[prefix] = Server(name, prefix, settings[name], config.environ)
    async with open_services() as nursery:
        yield Servers(list(servers.values()), nursery)


class Server:
    """One server: its connection while there is one, and the tools that it listed last."""

    def __init__(
        self, name: str, prefix: str, settings: McpServer, environ: Mapping[str, str]
    ) -> None:
        self.name, self._prefix, self._settings = name, prefix, settings
        self._environ = environ
        self.tools: Sequence[Tool] = ()
        self._attempt = self._first_attempt = Answer["Connection | None"]()
        """The outcome of the latest attempt to connect, or of the one that is about to be made."""
        self._wanted = trio.Event()
        """Set by a call, to cut the pause before the next attempt short."""
        self._sdk_loaded = trio.Event()
        self._first_list_deadline = 0.0
        self._timeouts = 0

    async def wait_for_tools(self) -> None:
        if not self._first_attempt.given:
            await self._sdk_loaded.wait()
            with trio.move_on_at(self._first_list_deadline):
                await self._first_attempt.wait()

    async def supervise(self) -> None:
        """Connect, and connect again whenever the connection ends, until cancelled."""
        patience = self._settings.connect_seconds or FIRST_LIST_SECONDS
        try:
            # The import takes half a second, which other sessions must not wait for.
            await trio.to_thread.run_sync(import_module, "turnkeeper.tools.mcp.connection")
        except ImportError as error:
            logger.error("The MCP server %s is left out: %s", self.name, error)
            self._attempt.give(None)
            return
        finally:
            self._first_list_deadline = trio.current_time() + patience
            self._sdk_loaded.set()
        pause, logged = MIN_PAUSE_SECONDS, None
        while True:
            began = trio.current_time()
            cause = await self._connect_and_stay()
            if self._attempt.given or cause != logged:  # One line for a failure that repeats.
                logger.warning("The MCP server %s is down, and is retried: %s", self.name, cause)
            self._attempt.give(None)
            self._attempt, self._wanted, logged = Answer(), trio.Event(), cause
            was_steady = trio.current_time() - began > MAX_PAUSE_SECONDS
            pause = MIN_PAUSE_SECONDS if was_steady else min(pause * 2, MAX_PAUSE_SECONDS)
            await trio.sleep(MIN_PAUSE_SECONDS)
            with trio.move_on_after(pause - MIN_PAUSE_SECONDS):
                await self._wanted.wait()

    async def _connect_and_stay(self) -> str:
        """Returns why the connection could not be made, or why it ended."""
        from turnkeeper.tools.mcp.connection import Connection

        connection = Connection(self.name, self._settings, self._environ)

        async def on_listed(specs: Sequence[ToolSpec]) -> None:
            self.tools = await trio.to_thread.run_sync(self._as_tools, specs)
            if not self._attempt.given:
                logger.info("The MCP server %s offers %d tools", self.name, len(self.tools))
                self._attempt.give(connection)
                self._timeouts = 0

        return await connection.serve(on_listed, self._settings.connect_seconds or CONNECT_SECONDS)

    async def _call(self, name: str, arguments: Arguments, context: ToolContext) -> ToolResult:
        from turnkeeper.tools.mcp.connection import NotSentError

        seconds = self._settings.timeout_seconds
        for _ in range(2):
            if (connection := await self._connection()) is None:
                break
            try:
                with trio.move_on_after(seconds):
                    result = await connection.call(name, arguments, context)
                    self._timeouts = 0
                    return result
            except NotSentError:
                continue
            self._timeouts += 1
            if self._timeouts >= MAX_TIMEOUTS_IN_A_ROW:
                connection.close(f"{self._timeouts} calls in a row timed out")
            raise ToolError(f"Timed out after {seconds:g} s. It may have taken effect.")
        raise ToolError(f"Not run: the MCP server {self.name} is unavailable.")

    async def _connection(self) -> "Connection | None":
        """The open connection, or else that of the next attempt, if it succeeds in time."""
        with trio.move_on_after(self._settings.timeout_seconds):
            while True:
                self._wanted.set()
                connection = await self._attempt.wait()
                if connection is None or connection.is_open:
                    return connection
                await connection.ended.wait()
        return None

    def _as_tools(self, specs: Sequence[ToolSpec]) -> list[Tool]:
        tools: dict[str, Tool] = {}
        for spec in sorted(specs, key=lambda spec: spec.name):
            if not self._is_wanted(spec.name):
                continue
            name = _free_name(f"{self._prefix}__{spec.name}", _MAX_NAME_CHARS, tools)
            make: Callable[..., Tool] = partial(
                Tool,
                name,
                spec.description,
                spec.parameters,
                partial(self._call, spec.name),
                parallel=self._settings.supports_parallel_tool_calls,
                timeout_seconds=float("inf"),  # `_call` tells the wait to connect from the call.
            )
            try:
                tools[name] = make()
            except ConfigError as error:
                logger.info("%s Its server alone checks its arguments.", error)
                tools[name] = make(check=partial(unquoted, schema=spec.parameters))
        return [tools[name] for name in sorted(tools)]

    def _is_wanted(self, name: str) -> bool:
        chosen = self._settings.tool_filter
        is_included = any(fnmatchcase(name, pattern) for pattern in chosen.include or ["*"])
        return is_included and not any(fnmatchcase(name, pattern) for pattern in chosen.exclude)


def _free_name(wanted: str, max_chars: int, taken: Collection[str]) -> str:
    """`wanted` in the characters and length that providers accept, numbered if it is taken."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "-", wanted)
    endings = (f"-{number}" if number > 1 else "" for number in count(1))
    names = (safe[: max_chars - len(ending)] + ending for ending in endings)
    return next(name for name in names if name not in taken)
