"""A TCP connection's life, from its first byte to its last. No failure of one reaches another.

A connection is unauthenticated until its client has shown a secret. Until then it has a short
deadline, and it is closed if a newer connection needs the room.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import trio

from turnkeeper.access.auth import Authenticator
from turnkeeper.access.origin import remote_peer
from turnkeeper.gateway.websocket import HANDSHAKE_SECONDS, serve_websocket
from turnkeeper.gateway.wire import GOODBYE_SECONDS, Wire
from turnkeeper.methods.hub import Hub
from turnkeeper.server import pages

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 20_000

_READ_BYTES = 64 * 1024


class Connections:
    def __init__(
        self, hub: Hub, authenticator: Authenticator, limit: int = MAX_CONNECTIONS
    ) -> None:
        self._hub, self._authenticator, self._limit = hub, authenticator, limit
        self._unauthenticated: dict[trio.CancelScope, None] = {}
        """Oldest first."""
        self.count = 0

    async def serve(self, stream: trio.abc.Stream, address: str) -> None:
        """Serve one client at `address`, and close `stream`. This raises nothing."""
        self.count += 1
        try:
            with self._until_authenticated() as life:
                await self._serve(stream, address, life)
                await _linger(stream)
        # wsproto raises the last of these for a header that is not text.
        except* (trio.BrokenResourceError, trio.ClosedResourceError, OSError, UnicodeError):
            logger.debug("The connection from %s broke", address, exc_info=True)
        except* Exception:
            logger.exception("The connection from %s failed", address)
        finally:
            self.count -= 1
            await trio.aclose_forcefully(stream)

    @contextmanager
    def _until_authenticated(self) -> Iterator[trio.CancelScope]:
        waiting = self._unauthenticated
        if waiting and len(waiting) + len(self._hub.audience.callers) >= self._limit:
            del waiting[oldest := next(iter(waiting))]
            oldest.cancel()
        with trio.move_on_after(HANDSHAKE_SECONDS + 2 * GOODBYE_SECONDS) as life:
            waiting[life] = None
            try:
                yield life
            finally:
                waiting.pop(life, None)

    async def _serve(self, stream: trio.abc.Stream, address: str, life: trio.CancelScope) -> None:
        hub, deadline = self._hub, trio.current_time() + HANDSHAKE_SECONDS

        def on_authenticated() -> None:
            self._unauthenticated.pop(life, None)
            life.deadline = float("inf")

        if not (request := await pages.read_request(stream)):
            return
        peer = remote_peer(address, request.headers, hub.runtime.config.gateway.trusted_proxies)
        if not request.is_upgrade:
            page = pages.page_for(hub, self._authenticator, request, peer)
            await pages.send_page(stream, page, with_body=request.method != "HEAD")
        elif hub.stopping or len(hub.audience.callers) >= self._limit:
            why = "stopping" if hub.stopping else "too many connections"
            await pages.send_page(stream, pages.status_page(HTTPStatus.SERVICE_UNAVAILABLE, why))
        else:
            wire = Wire(stream, request.raw, peer.address)
            del request  # The connection may last for months.
            await serve_websocket(hub, self._authenticator, wire, peer, deadline, on_authenticated)


async def _linger(stream: trio.abc.Stream) -> None:
    """Read what the client still sends. Closing with unread bytes would discard our last ones."""
    with trio.move_on_after(GOODBYE_SECONDS), suppress(trio.BrokenResourceError):
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        while await stream.receive_some(_READ_BYTES):
            pass
