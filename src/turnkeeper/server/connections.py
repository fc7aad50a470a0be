"""A TCP connection's life, from its first byte to its last. No failure of one reaches another.

A connection is unauthenticated until its client has shown a secret, and over HTTP again after each
response. Then it has a deadline, and it is closed if a newer connection needs the room.
"""

import logging
import math
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import trio

from turnkeeper.access.auth import Authenticator
from turnkeeper.access.origin import remote_peer
from turnkeeper.errors import UnavailableError
from turnkeeper.gateway.websocket import HANDSHAKE_SECONDS, WebSockets
from turnkeeper.gateway.wire import GOODBYE_SECONDS
from turnkeeper.http.exchange import AsgiApp, headers_of
from turnkeeper.methods.hub import Hub
from turnkeeper.server.http1 import Http1
from turnkeeper.server.pages import Pages

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 20_000
IDLE_SECONDS = 75
"""Between requests. Proxies and clients give a connection up sooner, so we never close it first."""

_READ_BYTES = 64 * 1024


class Connections:
    def __init__(
        self,
        hub: Hub,
        authenticator: Authenticator,
        app: AsgiApp,
        nursery: trio.Nursery,
        limit: int = MAX_CONNECTIONS,
    ) -> None:
        """The tasks that all connections share run in `nursery`."""
        self._hub, self._limit = hub, limit
        self._gateway = WebSockets(hub, authenticator, nursery)
        self._app, self._pages = app, Pages(hub, authenticator)
        self._unauthenticated: dict[trio.CancelScope, None] = {}
        """The scope of each such connection, the one that has waited longest first."""
        self._authenticated: set[trio.CancelScope] = set()
        self._websockets: set[trio.CancelScope] = set()
        self.count = 0

    @property
    def has_websockets(self) -> bool:
        """Whether any is still open. Only these need time to close: HTTP has no closing frame."""
        return bool(self._websockets)

    async def serve(self, stream: trio.abc.Stream, address: str) -> None:
        """Serve one client at `address`, and close `stream`. This raises nothing."""
        self.count += 1
        life = trio.CancelScope()
        try:
            with life:
                if websocket := await self._serve_http(stream, address, life):
                    await websocket
                await _linger(stream)
        # wsproto raises the last of these for a header that is not text.
        except* (trio.BrokenResourceError, trio.ClosedResourceError, OSError, UnicodeError):
            logger.debug("The connection from %s broke", address, exc_info=True)
        except* UnavailableError:
            logger.debug("The runtime stopped during a response to %s", address)
        except* Exception:
            logger.exception("The connection from %s failed", address)
        finally:
            self.count -= 1
            self._unauthenticated.pop(life, None)
            self._authenticated.discard(life)
            self._websockets.discard(life)
            await trio.aclose_forcefully(stream)

    async def _serve_http(
        self, stream: trio.abc.Stream, address: str, life: trio.CancelScope
    ) -> Awaitable[None] | None:
        """If a request asks for a WebSocket, this returns the serving of that, to be awaited.

        The WebSocket then keeps nothing of HTTP in memory.
        """
        http, seconds = Http1(stream, address), HANDSHAKE_SECONDS
        let_in = partial(self._mark_authenticated, life)
        while True:
            deadline = self._mark_unauthenticated(life, seconds)
            if not (scope := await http.next_request()):
                return None
            headers = headers_of(scope["headers"])
            is_websocket = headers.get("upgrade", "").lower() == "websocket"
            is_api = not is_websocket and _is_api(scope["path"])
            if (is_websocket or is_api) and len(self._authenticated) >= self._limit:
                await http.refuse(HTTPStatus.SERVICE_UNAVAILABLE, "too many connections")
                return None
            if is_websocket:
                break
            # The app asks for a request's body once it knows the caller, and never before.
            if not await http.serve(self._app if is_api else self._pages, scope, let_in):
                return None
            seconds = IDLE_SECONDS
        if self._hub.stopping:
            await http.refuse(HTTPStatus.SERVICE_UNAVAILABLE, "stopping")
            return None
        peer = remote_peer(address, headers, self._hub.runtime.config.gateway.trusted_proxies)
        self._websockets.add(life)
        return self._gateway.serve(stream, bytes(http.raw), peer, deadline, let_in)

    def _mark_unauthenticated(self, life: trio.CancelScope, seconds: float) -> float:
        """Give a connection `seconds` to show a secret, and return that deadline."""
        waiting, deadline = self._unauthenticated, trio.current_time() + seconds
        waiting.pop(life, None)
        self._authenticated.discard(life)
        if waiting and len(waiting) + len(self._authenticated) >= self._limit:
            del waiting[oldest := next(iter(waiting))]
            oldest.cancel()
        waiting[life], life.deadline = None, deadline + 2 * GOODBYE_SECONDS
        return deadline

    def _mark_authenticated(self, life: trio.CancelScope) -> None:
        if life not in self._authenticated:
            self._unauthenticated.pop(life, None)
            self._authenticated.add(life)
            life.deadline = math.inf


def _is_api(path: str) -> bool:
    from turnkeeper.http.routes import PREFIXES  # Its handlers take time and memory to import.

    return path.startswith(PREFIXES)


async def _linger(stream: trio.abc.Stream) -> None:
    """Read what the client still sends. Closing with unread bytes would discard our last ones."""
    with trio.move_on_after(GOODBYE_SECONDS), suppress(trio.BrokenResourceError):
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        while await stream.receive_some(_READ_BYTES):
            pass
