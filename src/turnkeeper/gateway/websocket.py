"""One WebSocket's life: the upgrade, the handshake, its requests, and its close."""

from collections.abc import Callable
from contextlib import ExitStack

import trio
from trio_websocket import ConnectionClosed, wrap_server_stream

from turnkeeper.access.auth import Authenticator
from turnkeeper.access.origin import RemotePeer
from turnkeeper.gateway.connection import Connection
from turnkeeper.gateway.handshake import shake_hands
from turnkeeper.gateway.requests import Requests
from turnkeeper.gateway.wire import Code, Wire
from turnkeeper.methods.hub import Hub
from turnkeeper.protocol.frames import MAX_FRAME_BYTES

HANDSHAKE_SECONDS = 15

_READ_BYTES = 64 * 1024
_LAST_REQUESTS_SECONDS = 5


async def serve_websocket(
    hub: Hub,
    authenticator: Authenticator,
    wire: Wire,
    peer: RemotePeer,
    deadline: float,
    on_authenticated: Callable[[], None],
) -> None:
    """Serve `wire` until it closes. The client must finish its handshake by `deadline`."""
    connection: Connection | None = None

    async def read() -> None:
        nonlocal connection
        try:
            with trio.move_on_at(deadline):
                upgrade = await wrap_server_stream(nursery, wire, 1, MAX_FRAME_BYTES, _READ_BYTES)
                socket = await upgrade.accept()
                connection = await shake_hands(hub, authenticator, socket, wire, peer, until_closed)
            if connection:
                on_authenticated()
                hub.audience.add(connection)
                await Requests(hub, connection, nursery).serve(socket)
            wire.close()
        except ConnectionClosed:  # After a proper close frame, the wire is closed already.
            wire.close(Code.PROTOCOL_ERROR)
        finally:
            if connection:
                hub.audience.remove(connection)

    with ExitStack() as until_closed:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            await wire.write()
            if connection:  # A client may send its messages and leave without waiting for answers.
                with trio.move_on_after(_LAST_REQUESTS_SECONDS):
                    await connection.wait_for_ordered_requests()
            nursery.cancel_scope.cancel()
