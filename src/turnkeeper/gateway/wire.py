"""The stream under one WebSocket: a bounded outbox, and the only task that writes to the socket.

trio-websocket reads, and answers pings and closes, through this. Its `send_message` takes a lock
and so a turn of the scheduler for each message; ours are framed here, and share a send.
"""

import logging
import struct
from contextlib import suppress
from enum import IntEnum

import trio

from turnkeeper.access.share import Line
from turnkeeper.protocol.frames import MAX_BUFFERED_BYTES, MAX_HANDSHAKE_BYTES
from turnkeeper.tasks import while_loop_is_busy

logger = logging.getLogger(__name__)

STALL_SECONDS = 60
GOODBYE_SECONDS = 1

_GATHER_SECONDS = 0.004
_SLICE_BYTES = 256 * 1024
_TEXT, _CLOSE = 0x81, 0x88  # Whole frames, by RFC 6455.
_MAX_HEADER_BYTES = 14
_MAX_REASON_BYTES = 123


class Code(IntEnum):
    """Why a WebSocket is closed."""

    NORMAL = 1000
    PROTOCOL_ERROR = 1002
    POLICY = 1008
    TOO_BIG = 1009
    RESTART = 1012
    TRY_LATER = 1013


class Wire(trio.abc.Stream):
    def __init__(self, stream: trio.abc.Stream, head: bytes, peer: str) -> None:
        """`head` is the HTTP request, which has been read from `stream` already."""
        self._stream, self._head, self._peer = stream, head, peer
        self._outbox = bytearray()
        self._sending_bytes = self._messages = 0
        self._was_shared = False
        """True if the last send held several messages: then the next waits to gather more."""
        self._writer = trio.lowlevel.ParkingLot()
        self._writing = trio.CancelScope()
        self._allowance = MAX_HANDSHAKE_BYTES + _MAX_HEADER_BYTES
        self._admitted = trio.Event()
        self.first_message = trio.CancelScope()
        """Is cancelled when a client sends over `MAX_HANDSHAKE_BYTES` before it is admitted."""
        self.closed = False
        self.line: Line | None = None
        """Set for an end user, whose bytes are read at a limited rate."""

    @property
    def backlog_bytes(self) -> int:
        return self._sending_bytes + len(self._outbox)

    def send(self, text: bytes) -> None:
        """Queue one message. A client that is too far behind is dropped, and slows nobody."""
        size = len(text)
        if size < 126:
            self._put(bytes((_TEXT, size)), text)
        elif size < 65_536:
            self._put(struct.pack("!BBH", _TEXT, 126, size), text)
        else:
            self._put(struct.pack("!BBQ", _TEXT, 127, size), text)

    def close(self, code: Code = Code.NORMAL, reason: str = "") -> None:
        """What is queued goes first, if the client takes it in time."""
        if not self.closed:
            # It may not be cut inside a character.
            body = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore").encode()
            self._outbox += struct.pack("!BBH", _CLOSE, 2 + len(body), code) + body
            self._seal()

    def admit(self) -> None:
        """Lift the limit on what the client may send: it has shown its secret."""
        self._admitted.set()

    async def write(self) -> None:
        """Send the outbox as it fills. Returns when nothing more can be sent."""
        with self._writing, suppress(trio.BrokenResourceError):
            while self._outbox or not self.closed:
                if not self._outbox:
                    await self._writer.park()
                await while_loop_is_busy(_GATHER_SECONDS if self._was_shared else 0)
                self._was_shared, self._messages = self._messages > 2, 0
                await self._send_outbox()
        self.closed = True

    async def _send_outbox(self) -> None:
        unsent, self._outbox = memoryview(self._outbox), bytearray()
        while unsent:
            self._sending_bytes = len(unsent)
            with trio.move_on_after(STALL_SECONDS) as stall:
                await self._stream.send_all(unsent[:_SLICE_BYTES])
            if stall.cancelled_caught:
                logger.warning("Dropping %s, which has stopped reading.", self._peer)
                self._writing.cancel()
            unsent = unsent[_SLICE_BYTES:]
        self._sending_bytes = 0

    def _put(self, header: bytes, body: bytes) -> None:
        if self.closed:
            return
        if self._sending_bytes + len(self._outbox) + len(body) > MAX_BUFFERED_BYTES:
            logger.warning("Dropping %s, which reads too slowly.", self._peer)
            self._outbox.clear()
            self.close(Code.POLICY, "slow consumer")
            return
        if not self._outbox:
            self._writer.unpark()
        self._messages += 1
        self._outbox += header
        self._outbox += body

    def _seal(self) -> None:
        """Take no more messages, and give those in the outbox a moment to go out."""
        self.closed = True
        self._writing.deadline = trio.current_time() + GOODBYE_SECONDS
        self._writer.unpark()

    # For trio-websocket

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._put(b"", bytes(data))
        if data[0] == _CLOSE and not self.closed:
            self._seal()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if self._head:
            head, self._head = self._head, b""
            return head
        if self._allowance <= 0 and not self._admitted.is_set():
            self.first_message.cancel()  # This does nothing if the message is already whole.
            await self._admitted.wait()
        if self._admitted.is_set():
            data = await self._stream.receive_some(max_bytes)
            if self.line:
                await self.line.pace_bytes(len(data))
            return data
        data = await self._stream.receive_some(self._allowance)
        self._allowance -= len(data)
        return data

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """trio-websocket gives up. A close frame would have closed this, so it is an error."""
        if self._admitted.is_set():
            self.close(Code.PROTOCOL_ERROR)
        elif not self.closed:
            self._seal()
