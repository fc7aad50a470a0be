"""A connection's bytes, plain or through TLS, that can be read without waiting.

trio's streams can be read only by awaiting them, and each read costs a turn of the scheduler.
Every method here raises `OSError`, which includes `ssl.SSLError`, if the connection fails.
"""

import socket
import ssl
from contextlib import suppress

import trio

_READ_BYTES = 65_536
_RECORD_BYTES = 16_384
"""The most that one TLS record holds."""


class Channel:
    """A TCP connection. One task uses it at a time."""

    def __init__(self, tcp: socket.socket) -> None:
        self._tcp = tcp
        self.fd = tcp.fileno()
        self.has_ended_tls = False
        """The server may then keep the socket open, so that it never becomes readable."""

    async def send(self, data: bytes) -> None:
        """Return once the kernel has all of `data`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._tcp.send(unsent) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._tcp)

    async def wait_readable(self) -> None:
        """Return once `receive_nowait` may have something."""
        await trio.lowlevel.wait_readable(self._tcp)

    def receive_nowait(self) -> bytes | None:
        """What has arrived; `b""` once the server has hung up, and `None` if there is nothing."""
        try:
            return self._tcp.recv(_READ_BYTES)
        except BlockingIOError:
            return None

    def close(self) -> None:
        self._tcp.close()


class TlsChannel(Channel):
    """TLS in memory, so that one system call reads any number of records."""

    def __init__(self, tcp: socket.socket, context: ssl.SSLContext, host: str) -> None:
        super().__init__(tcp)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    async def shake_hands(self) -> None:
        """Set up TLS, and check the server's certificate."""
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.do_handshake()
            await self.wait_readable()
            if records := super().receive_nowait():
                self._incoming.write(records)
            elif records is not None:
                self._incoming.write_eof()

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await super().send(self._outgoing.read())

    async def wait_readable(self) -> None:
        if self._outgoing.pending:  # The server may be waiting for our part of a handshake.
            await super().send(self._outgoing.read())
        if not self.has_ended_tls:
            await super().wait_readable()

    def receive_nowait(self) -> bytes | None:
        records = b"" if self.has_ended_tls else Channel.receive_nowait(self)
        if not records:
            return records  # HTTP tells a whole body from a cut one, so TLS need not.
        incoming, decrypt, pieces = self._incoming, self._tls.read, []
        incoming.write(records)
        try:
            while incoming.pending and not self.has_ended_tls:
                pieces.append(piece := decrypt(_RECORD_BYTES))
                self.has_ended_tls = not piece
        except ssl.SSLWantReadError:
            pass  # The rest is part of a record, or a record that holds no data.
        return b"".join(pieces) or None


async def open_channel(host: str, port: int, context: ssl.SSLContext | None) -> Channel:
    """Connect, with TLS if there is a `context`."""
    stream = await trio.open_tcp_stream(host, port)
    tcp = socket.socket(fileno=stream.socket.detach())
    try:
        tcp.setblocking(False)
        if context is None:
            return Channel(tcp)
        channel = TlsChannel(tcp, context, host)
        await channel.shake_hands()
    except BaseException:
        tcp.close()
        raise
    return channel
