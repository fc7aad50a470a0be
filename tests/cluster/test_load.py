"""The trial's own clients."""

import gc
import socket
import struct
from types import SimpleNamespace

import trio

from tests.cluster.load import Line


async def test_a_line_whose_gateway_dies_in_the_handshake_closes_its_socket_and_dials_again():
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    line = Line(SimpleNamespace(port=listener.socket.getsockname()[1]), on_chat=None)
    with trio.move_on_after(10) as patience:
        async with listener, trio.open_nursery() as nursery:
            nursery.start_soon(line.serve)
            for _ in range(2):
                async with await listener.accept() as stream:
                    assert (await stream.receive_some()).startswith(b"GET /")
                    # So the close is a reset, as that of a killed process with unread data is.
                    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            nursery.cancel_scope.cancel()
    gc.collect()  # A socket that was left open warns now, which fails the test.
    assert not patience.cancelled_caught
