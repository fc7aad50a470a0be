"""One connection to one MCP server, on the official SDK. Its errors are translated here."""

import logging
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

import anyio
import httpx2
import mcp_types as types
import trio
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from turnkeeper import __version__
from turnkeeper.config.schema import McpServer
from turnkeeper.errors import ToolError
from turnkeeper.models.model import ToolSpec
from turnkeeper.tasks import open_services
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.mcp.content import result_of
from turnkeeper.tools.results import ToolResult
from turnkeeper.trust import client_context

logger = logging.getLogger(__name__)

MAX_LIST_PAGES = 100
_MAX_LOG_CHARS = 2000
_RELISTEN_SECONDS = 1

OnListed = Callable[[Sequence[ToolSpec]], Awaitable[None]]


class NotSentError(Exception):
    """The server did not take the call, so it may be sent again on a new connection."""


class Connection:
    """It is opened once, by `serve`. Any task may `call` it while it `is_open`."""

    def __init__(self, name: str, settings: McpServer, environ: Mapping[str, str]) -> None:
        self._name, self._settings, self._environ = name, settings, environ
        self._client: Client | None = None
        self._scope = trio.CancelScope()
        self._cause = ""
        self._last_words = ""
        """The latest line on the process's standard error."""
        self._tools_changed = trio.Event()
        self.ended = trio.Event()

    @property
    def is_open(self) -> bool:
        return self._client is not None and not self._scope.cancel_called

    def close(self, cause: str) -> None:
        """Have `serve` end the connection and return `cause`, unless it has an earlier one."""
        self._cause = self._cause or cause
        self._scope.cancel()

    async def serve(self, on_listed: OnListed, connect_seconds: float) -> str:
        """Connect, and report the tools then and at each change. Returns why it all ended."""
        self._scope.relative_deadline = connect_seconds
        try:
            with self._scope:
                await self._serve(on_listed)
        except Exception as error:
            self._cause = self._cause or _describe(error)
        finally:
            self._scope.cancel()
            self.ended.set()
        cause = self._cause or f"it did not answer within {connect_seconds:g} s"
        return f"{cause}. Its last output was {self._last_words!r}" if self._last_words else cause

    async def call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Raises `NotSentError`, or `ToolError` with what to tell the model."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            context.progress(message or "", done=progress, total=total)

        if not (self._client and self.is_open):
            raise NotSentError
        try:
            return result_of(await self._client.call_tool(name, arguments, None, on_progress))
        except MCPError as error:
            if _was_not_taken(error):
                self.close("it was restarted, or cannot be reached")
                raise NotSentError from None
            if not isinstance(error, ConnectionClosedError):
                raise ToolError(f"The MCP server answered with an error: {error}") from None
            raise ToolError(
                f"The connection to the MCP server {self._name} was lost during the call. "
                "It may have taken effect."
            ) from None

    async def _serve(self, on_listed: OnListed) -> None:
        settings = self._settings
        if settings.command:
            return await self._serve_over(self._stdio(settings.command), on_listed)
        tls = await trio.to_thread.run_sync(self._tls)
        if settings.transport != "sse":
            try:
                return await self._serve_over(self._http(tls), on_listed)
            except* MCPError:
                # With no transport named, a server that refuses this one may have the older one.
                if settings.transport or self._client:
                    raise
        self._cause = ""
        sse = sse_client(settings.url or "", httpx_client_factory=lambda *_, **__: self._httpx(tls))
        return await self._serve_over(self._watched(sse), on_listed)

    async def _serve_over(self, transport: Any, on_listed: OnListed) -> None:
        about = types.Implementation(name="turnkeeper", version=__version__)
        client = Client(transport, client_info=about, message_handler=self._on_message, cache=None)
        async with client, open_services() as nursery:
            self._client = client
            nursery.start_soon(self._listen, client)
            while True:
                self._tools_changed = changed = trio.Event()
                specs = await _list_tools(client)
                self._scope.deadline = inf
                await on_listed(specs)
                await changed.wait()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_changed.set()

    async def _listen(self, client: Client) -> None:
        """Since the revision of 2026-07-28, a server tells of changes only those who subscribe."""
        offered = client.server_capabilities.tools
        if not (offered and offered.list_changed):
            return
        with suppress(ListenNotSupportedError, MCPError):
            while True:
                with suppress(SubscriptionLost):  # A proxy may cut a stream that is quiet.
                    async with client.listen(tools_list_changed=True) as changes:
                        async for _ in changes:
                            self._tools_changed.set()
                await trio.sleep(_RELISTEN_SECONDS)
                self._tools_changed.set()

    @asynccontextmanager
    async def _stdio(self, command: str) -> AsyncIterator[Any]:
        """The SDK adds only HOME, LOGNAME, PATH, SHELL, TERM and USER to the entry's variables."""
        settings = self._settings
        process = StdioServerParameters(
            command=command, args=list(settings.args), env=settings.env, cwd=settings.cwd
        )
        reading, writing = os.pipe()
        with os.fdopen(writing, "w") as errors:
            async with trio.lowlevel.FdStream(reading) as stream, open_services() as nursery:
                nursery.start_soon(self._log_errors, stream)
                async with self._watched(stdio_client(process, errors)) as streams:
                    yield streams

    @asynccontextmanager
    async def _http(self, tls: ssl.SSLContext) -> AsyncIterator[Any]:
        async with (
            self._httpx(tls) as http,
            streamable_http_client(
                self._settings.url or "", http_client=http, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def _httpx(self, tls: ssl.SSLContext) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._settings.headers,
            verify=tls,
            timeout=None,  # Connecting and calling have deadlines of their own.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [_mend_status]},
        )

    def _tls(self) -> ssl.SSLContext:
        settings = self._settings
        context = client_context(self._environ)
        if not settings.ssl_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if settings.client_cert:
            context.load_cert_chain(settings.client_cert, settings.client_key)
        return context

    @asynccontextmanager
    async def _watched(self, transport: Any) -> AsyncIterator[Any]:
        """`transport`, closing this connection when it ends. The SDK would tell only a call."""

        async def pass_on() -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    await sender.send(message)
                self.close("it exited" if self._settings.command else "it closed the connection")

        sender, receiver = anyio.create_memory_object_stream[Any]()
        with sender, receiver:
            async with transport as (incoming, outgoing), open_services() as nursery:
                nursery.start_soon(pass_on)
                yield receiver, outgoing

    async def _log_errors(self, stream: trio.lowlevel.FdStream) -> None:
        async for data in stream:
            if text := data.decode(errors="replace").strip():
                self._last_words = text.splitlines()[-1][-_MAX_LOG_CHARS:]
                logger.debug("The MCP server %s wrote %r", self._name, text[-_MAX_LOG_CHARS:])


async def _list_tools(client: Client) -> list[ToolSpec]:
    specs, cursor = list[ToolSpec](), None
    for _ in range(MAX_LIST_PAGES if client.server_capabilities.tools else 0):
        page = await client.list_tools(cursor=cursor)
        specs += [ToolSpec(x.name, x.description or "", x.input_schema) for x in page.tools]
        if not (cursor := page.next_cursor):
            break
    return specs


async def _mend_status(response: httpx2.Response) -> None:
    """For an unknown session, the reference server answers 400 where the specification has 404."""
    if response.status_code == 400 and "mcp-session-id" in response.request.headers:
        response.status_code = 404


def _was_not_taken(error: MCPError) -> bool:
    """Whether an HTTP server could not be reached, or no longer knows this client's session."""
    is_forgotten = isinstance(error, SessionNotFoundError)
    # The SDK also gives this cause when it fails to resume the answer to a call that had begun.
    is_unreachable = isinstance(error.__cause__, httpx2.ConnectError)
    return is_forgotten or (is_unreachable and error.message.startswith("HTTP request failed"))


def _describe(error: BaseException) -> str:
    """For the log. The address is left out, as it may hold a key."""
    if isinstance(error, BaseExceptionGroup):
        return _describe(error.exceptions[0])
    if isinstance(error, httpx2.HTTPStatusError):
        return f"it answered with HTTP {error.response.status_code}"
    return f"{type(error).__name__}: {error}"
