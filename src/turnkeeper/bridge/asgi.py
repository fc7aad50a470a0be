"""The HTTP API inside another program's web server."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import trio

from turnkeeper import blocking, tracing
from turnkeeper.access.auth import Authenticator
from turnkeeper.bridge.callbacks import ProgramLoop
from turnkeeper.bridge.handles import Handle
from turnkeeper.errors import UnavailableError
from turnkeeper.http.app import App, open_app
from turnkeeper.http.exchange import AsgiApp, Receive, Scope, Send
from turnkeeper.methods.hub import open_hub
from turnkeeper.protocol.discovery import find_credential
from turnkeeper.runtime.runtime import Runtime

UserId = str | int | None
Identify = Callable[[Scope], UserId | Awaitable[UserId]]


def asgi_app(runtime: Runtime | blocking.Runtime, *, identify: Identify | None = None) -> AsgiApp:
    """Return the HTTP API of `runtime` as an ASGI app, to mount in FastAPI or Starlette.

    The app serves for as long as the runtime is open. A request needs the gateway's secret, an end
    user's token, or an id from `identify`. The host's own dependencies do not run for it.

    Args:
        runtime: An open runtime, on trio, asyncio or threads.
        identify: A function, async or not, of a request's ASGI scope. It returns the id of the end
            user who is asking, or `None`. That user reaches only their own sessions. It is called
            on the server's event loop, and what it raises goes to the host.

    Raises:
        ConfigError: The gateway's token file exists and cannot be read.
    """
    mounted = _Mounted(runtime._target if isinstance(runtime, Handle) else runtime)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await _serve_no_http(scope, receive, send)
            return
        user_id = await _user_id(identify, scope) if identify else None
        has_responded = False

        async def send_and_note(message: MutableMapping[str, Any]) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        try:
            if isinstance(runtime, Handle):
                host = ProgramLoop(asyncio.get_running_loop())
                on_host = (
                    partial(host.run, receive),
                    lambda it: host.run(partial(send_and_note, it)),
                )
                await runtime._loop.run(partial(mounted.serve, scope, *on_host, user_id))
            else:
                await mounted.serve(scope, receive, send_and_note, user_id)
        except UnavailableError as error:
            if has_responded:
                raise
            status = HTTPStatus.SERVICE_UNAVAILABLE.value
            await send({"type": "http.response.start", "status": status, "headers": []})
            await send({"type": "http.response.body", "body": str(error).encode()})

    return app


class _Mounted:
    """Opens the app at the first request, because a mounted app gets no lifespan events."""

    def __init__(self, runtime: Any) -> None:
        self._runtime: Runtime = runtime
        self._authenticator = Authenticator(runtime, find_credential(runtime.config))
        self._app: App | None = None
        self._opening = trio.Lock()

    async def serve(self, scope: Scope, receive: Receive, send: Send, user_id: str | None) -> None:
        if self._app is None:
            async with self._opening:
                self._app = self._app or await self._runtime._keep_open(self._open())
        if parent := tracing.traceparent():  # The host's span of this request is the nearer parent.
            others = [header for header in scope["headers"] if header[0] != b"traceparent"]
            scope = {**scope, "headers": [*others, (b"traceparent", parent.encode())]}
        await self._app(scope, receive, send, user_id)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[App]:
        async with open_hub(self._runtime) as hub, open_app(hub, self._authenticator) as app:
            try:
                yield app
            finally:
                self._app = None
                hub.disconnect_all()


async def _user_id(identify: Identify, scope: Scope) -> str | None:
    found = identify(scope)
    user_id = await found if inspect.isawaitable(found) else found
    if isinstance(user_id, bool) or not isinstance(user_id, str | int | None):
        raise TypeError(f"identify must return a user's id or None, not {type(user_id).__name__}.")
    return None if user_id in (None, "") else str(user_id)


async def _serve_no_http(scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse a WebSocket. A server that runs the app by itself also sends it lifespan events."""
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
        return
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})
