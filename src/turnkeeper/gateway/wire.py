"""One WebSocket as whole messages, in both directions. wsproto parses what the client sends.

Invariants:

- The socket is read only while `receive` is awaited, so a client that is ahead waits in TCP.
- An idle connection has one task, which is inside `receive`, and keeps nothing of its last message.
- Nothing is queued after a close frame.
"""

import logging
import math
import struct
from enum import IntEnum

import trio
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import Connection as Parser
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import RemoteProtocolError

from turnkeeper.access.share import Line
from turnkeeper.gateway.outbox import Outbox, Writers
from turnkeeper.protocol.frames import MAX_BUFFERED_BYTES, MAX_FRAME_BYTES, MAX_HANDSHAKE_BYTES

logger = logging.getLogger(__name__)

GOODBYE_SECONDS = 1

_READ_BYTES = 64 * 1024
_FRAMES_PER_TURN = 8  # One read may hold thousands of frames, and other tasks need turns.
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


class Wire:
    """Call `upgrade`, read inside `reading`, then `finish`; and `release` in any case."""

    def __init__(
        self, stream: trio.abc.Stream, peer: str, writers: Writers, nursery: trio.Nursery
    ) -> None:
        self._stream, self._peer = stream, peer
        self._parser = Parser(ConnectionType.SERVER)
        self._outbox = Outbox(stream, peer, writers, nursery, self._stop_writing)
        self._allowance: int | None = MAX_HANDSHAKE_BYTES + _MAX_HEADER_BYTES
        """How many more bytes the client may send before it is admitted."""
        self._frames_since_turn = 0
        self.reading = trio.CancelScope()
        """Is cancelled once no more of the client's messages are wanted."""
        self.closed = False
        """True once nothing more can be queued."""
        self.line: Line | None = None
        """Set for an end user, whose bytes are read at a limited rate."""

    @property
    def backlog_bytes(self) -> int:
        return len(self._outbox)

    def upgrade(self, head: bytes) -> bool:
        """Answer the HTTP request `head`. Returns `False`, with the wire closed, if it is bad."""
        handshake = WSConnection(ConnectionType.SERVER)
        try:
            handshake.receive_data(head)
            self._put(b"", handshake.send(events.AcceptConnection()))
        except RemoteProtocolError as error:
            self._put(b"", handshake.send(error.event_hint or events.RejectConnection()))
            self.closed = True
        return not self.closed

    def admit(self) -> None:
        """Lift the limits of time and size on a client that has shown its secret."""
        self._allowance = None
        if not self.closed:
            self.reading.deadline = math.inf

    async def receive(self) -> bytes | None:
        """The next message, whether text or binary; or `None`, with the wire closed."""
        message = bytearray()
        while not self.reading.cancel_called:
            event = next(self._parser.events(), None)
            if event is None:
                await self._read()
                self._frames_since_turn = 0
                continue
            if self._frames_since_turn == _FRAMES_PER_TURN:
                await trio.lowlevel.checkpoint()
                self._frames_since_turn = 0
            self._frames_since_turn += 1
            if isinstance(event, events.Message):
                message += event.data.encode() if isinstance(event.data, str) else event.data
                if len(message) > MAX_FRAME_BYTES:
                    self.close(Code.TOO_BIG, f"a frame has at most {MAX_FRAME_BYTES} bytes")
                elif event.message_finished:
                    return bytes(message)
            elif isinstance(event, events.Ping):
                self._put(b"", self._parser.send(event.response()))
            elif isinstance(event, events.CloseConnection):  # The client's, or a framing error.
                has_code = event.code != CloseReason.NO_STATUS_RCVD
                self.close(event.code if has_code else Code.NORMAL, event.reason or "")
        return None

    def send(self, text: bytes) -> None:
        """Queue one message. A client that is too far behind is dropped, and slows nobody."""
        size = len(text)
        if size < 126:
            self._put(bytes((_TEXT, size)), text)
        elif size < 65_536:
            self._put(struct.pack("!BBH", _TEXT, 126, size), text)
        else:
            self._put(struct.pack("!BBQ", _TEXT, 127, size), text)

    def close(self, code: int = Code.NORMAL, reason: str = "") -> None:
        """Stop reading. What is queued goes first, if the client takes it in time."""
        self.reading.cancel()
        if not self.closed:
            self.closed = True
            # It may not be cut inside a character.
            body = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore").encode()
            self._outbox.put(struct.pack("!BBH", _CLOSE, 2 + len(body), code), body)

    async def finish(self) -> None:
        """Close, and give what is queued a moment to go out."""
        self.close()
        with trio.move_on_after(GOODBYE_SECONDS):
            await self._outbox.wait_until_empty()

    def release(self) -> None:
        """Drop what has not begun to leave, and stop counting against an end user's quota."""
        self.closed = True
        self._outbox.discard()
        if self.line:
            self.line.close()

    async def _read(self) -> None:
        """Give the parser more bytes, or close."""
        if self._allowance == 0:
            self.close(Code.TOO_BIG)
            return
        try:
            data = await self._stream.receive_some(self._allowance or _READ_BYTES)
        except trio.BrokenResourceError:
            data = b""
        if not data:
            self.close(Code.PROTOCOL_ERROR)
        elif self._allowance:
            self._allowance -= len(data)
        elif self.line:
            await self.line.pace_bytes(len(data))
        self._parser.receive_data(bytes(data))

    def _put(self, header: bytes, body: bytes) -> None:
        if self.closed:
            return
        if len(self._outbox) + len(body) > MAX_BUFFERED_BYTES:
            logger.warning("Dropping %s, which reads too slowly.", self._peer)
            self._outbox.discard()
            self.close(Code.POLICY, "slow consumer")
        else:
            self._outbox.put(header, body)

    def _stop_writing(self) -> None:
        """What the client sent before it left is still read, for a moment."""
        self.closed = True
        self.reading.deadline = min(self.reading.deadline, trio.current_time() + GOODBYE_SECONDS)
