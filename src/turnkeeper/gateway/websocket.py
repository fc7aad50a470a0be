"""One WebSocket's life: the upgrade, the handshake, its requests, and its close."""

from collections.abc import Callable

import trio

from turnkeeper.access.auth import Authenticator
from turnkeeper.access.origin import RemotePeer
from turnkeeper.gateway.handshake import shake_hands
from turnkeeper.gateway.outbox import Writers
from turnkeeper.gateway.requests import Requests
from turnkeeper.gateway.wire import Wire
from turnkeeper.methods.hub import Hub

HANDSHAKE_SECONDS = 15

_LAST_REQUESTS_SECONDS = 5


class WebSockets:
    """Serves a server's WebSockets. The tasks that they share run in `nursery`."""

    def __init__(self, hub: Hub, authenticator: Authenticator, nursery: trio.Nursery) -> None:
        self._hub, self._authenticator, self._writers = hub, authenticator, Writers(nursery)

    async def serve(
        self,
        stream: trio.abc.Stream,
        head: bytes,
        peer: RemotePeer,
        deadline: float,
        on_authenticated: Callable[[], None],
    ) -> None:
        """Serve `stream` until it closes.

        `head` is its HTTP request. The client must finish its handshake by `deadline`.
        """
        hub, connection = self._hub, None
        async with trio.open_nursery() as nursery:
            wire = Wire(stream, peer.address, self._writers, nursery)
            wire.reading.deadline = deadline
            try:
                with wire.reading:
                    if wire.upgrade(head):
                        connection = await shake_hands(hub, self._authenticator, wire, peer)
                    if connection:
                        on_authenticated()
                        del head, peer, on_authenticated  # The connection may last for months.
                        await Requests(hub, connection, nursery).serve()
                await wire.finish()
                if connection:  # A client may send its messages and leave without the answers.
                    with trio.move_on_after(_LAST_REQUESTS_SECONDS):
                        await connection.wait_for_ordered_requests()
            finally:
                wire.release()
            nursery.cancel_scope.cancel()
