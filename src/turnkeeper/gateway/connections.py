"""A connection's life, from its first byte to its last. No failure of one reaches another."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection, wrap_server_stream

from turnkeeper.access.origin import Visitor, visitor_of
from turnkeeper.gateway.dispatch import Dispatcher
from turnkeeper.gateway.handshake import shake_hands
from turnkeeper.gateway.hub import Hub
from turnkeeper.gateway.wire import GOODBYE_SECONDS, Code, Wire
from turnkeeper.protocol.frames import MAX_FRAME_BYTES
from turnkeeper.server import pages

logger = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 15
MAX_CONNECTIONS = 20_000

_READ_BYTES = 64 * 1024


class Connections:
    def __init__(self, hub: Hub, limit: int = MAX_CONNECTIONS) -> None:
        self._hub, self._limit = hub, limit
        self._strangers: dict[trio.CancelScope, None] = {}
        """Those that have yet to be admitted, oldest first."""
        self.count = 0

    async def serve(self, stream: trio.abc.Stream, peer: str) -> None:
        self.count += 1
        try:
            with self._as_stranger() as life:
                await self._serve(stream, peer, life)
                await _linger(stream)
        # wsproto raises the last of these for a header that is not text.
        except* (trio.BrokenResourceError, trio.ClosedResourceError, OSError, UnicodeError):
            logger.debug("The connection from %s broke", peer, exc_info=True)
        except* Exception:
            logger.exception("The connection from %s failed", peer)
        finally:
            self.count -= 1
            await trio.aclose_forcefully(stream)

    @contextmanager
    def _as_stranger(self) -> Iterator[trio.CancelScope]:
        """When there is no room, the oldest stranger goes: silent ones cannot keep clients out."""
        if (
            self._strangers
            and len(self._strangers) + len(self._hub.audience.clients) >= self._limit
        ):
            del self._strangers[oldest := next(iter(self._strangers))]
            oldest.cancel()
        with trio.move_on_after(HANDSHAKE_SECONDS + 2 * GOODBYE_SECONDS) as life:
            self._strangers[life] = None
            try:
                yield life
            finally:
                self._strangers.pop(life, None)

    async def _serve(self, stream: trio.abc.Stream, peer: str, life: trio.CancelScope) -> None:
        hub, deadline = self._hub, trio.current_time() + HANDSHAKE_SECONDS
        if not (request := await pages.read_request(stream)):
            return
        visitor = visitor_of(peer, request.headers, hub.runtime.config.gateway.trusted_proxies)
        if not request.is_upgrade:
            page = pages.page_for(hub, request, visitor)
            await pages.send_page(stream, page, with_body=request.method != "HEAD")
        elif hub.stopping or len(hub.audience.clients) >= self._limit:
            why = "stopping" if hub.stopping else "too many connections"
            await pages.send_page(stream, pages.status_page(HTTPStatus.SERVICE_UNAVAILABLE, why))
        else:
            wire = Wire(stream, request.raw, visitor.address)
            del request  # The connection may last for months.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._converse, wire, visitor, nursery, life, deadline)
                await wire.write()
                nursery.cancel_scope.cancel()

    async def _converse(
        self,
        wire: Wire,
        visitor: Visitor,
        nursery: trio.Nursery,
        life: trio.CancelScope,
        deadline: float,
    ) -> None:
        hub, client = self._hub, None
        try:
            with trio.move_on_at(deadline):
                socket = await _upgraded(wire, nursery)
                client = await shake_hands(hub, socket, wire, visitor)
            if client:
                self._strangers.pop(life, None)
                life.deadline = float("inf")
                hub.audience.add(client)
                await Dispatcher(hub, client).serve(socket, nursery)
            wire.close()
        except ConnectionClosed:  # A client that said goodbye has had its answer.
            wire.close(Code.PROTOCOL_ERROR)
        finally:
            if client:
                hub.audience.remove(client)


async def _upgraded(wire: Wire, nursery: trio.Nursery) -> WebSocketConnection:
    proposal = await wrap_server_stream(nursery, wire, 1, MAX_FRAME_BYTES, _READ_BYTES)
    return await proposal.accept()


async def _linger(stream: trio.abc.Stream) -> None:
    """Closing a socket that has unread bytes resets it, and the client loses our last words."""
    with trio.move_on_after(GOODBYE_SECONDS), suppress(trio.BrokenResourceError):
        if isinstance(stream, trio.abc.HalfCloseableStream):
            await stream.send_eof()
        while await stream.receive_some(_READ_BYTES):
            pass
