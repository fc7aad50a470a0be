"""One connection to a gateway, from its handshake to its loss."""

import math
import os
import ssl
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit, urlunsplit

import h11
import msgspec
import trio
from trio_websocket import (
    ConnectionClosed,
    ConnectionRejected,
    WebSocketConnection,
    wrap_client_stream,
)

from turnkeeper import __version__, jsontext
from turnkeeper.client.errors import NoAnswerError, ProtocolError, RefusedError, error_of
from turnkeeper.client.payloads import Hello, read
from turnkeeper.errors import InvalidRequestError
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import EventFrame, ResponseFrame
from turnkeeper.tasks import open_services
from turnkeeper.trust import client_context

SILENT_TICKS = 2
GOODBYE_SECONDS = 1
_READ_BYTES = 256 * 1024
_FAILURES = (
    OSError,
    trio.TooSlowError,
    trio.BrokenResourceError,
    ConnectionClosed,
    ConnectionRejected,
    h11.ProtocolError,
)


class Dialling(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of each attempt to connect."""

    url: str
    auth: dict[str, str]
    scopes: Sequence[str]
    caps: Sequence[str]
    tls: ssl.SSLContext | None
    timeout_seconds: float
    reconnect_seconds: float

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("ws", "wss") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not self.url.isascii():
            raise InvalidRequestError("A gateway's URL is like ws://127.0.0.1:18789 or wss://host.")

    @property
    def host(self) -> str:
        """The URL's host and port, without any credentials."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def __repr__(self) -> str:  # It holds credentials.
        return f"the gateway at {self.host}"


class Link:
    """An open connection. Its methods raise `ConnectionClosed`, which `open_link` translates."""

    def __init__(self, socket: WebSocketConnection) -> None:
        self._socket = socket
        self.hello = Hello()

    async def send(self, frame: bytes) -> None:
        await self._socket.send_message(frame.decode())

    async def receive(self) -> ResponseFrame | EventFrame:
        """A gateway ticks, so a long silence means that the connection is dead."""
        with trio.fail_after(SILENT_TICKS * self.hello.policy.tick_interval_ms / 1000):
            message = await self._socket.get_message()
        data = message.encode() if isinstance(message, str) else message
        try:
            return jsontext.decode(data, frames.SERVER_FRAME)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"The server sent what is not a gateway's frame: {error}") from None

    async def shake_hands(self, dialling: Dialling) -> None:
        await self.receive()  # The challenge. Its nonce is for signed devices.
        identity = {"id": "gateway-client", "mode": "backend"}
        params = {
            "minProtocol": frames.PROTOCOL,
            "maxProtocol": frames.PROTOCOL,
            "client": {**identity, "version": __version__, "platform": sys.platform},
            "role": "operator",
            "scopes": dialling.scopes,
            "caps": dialling.caps,
            "auth": dialling.auth,
        }
        await self.send(frames.request("connect", "connect", params))
        while not isinstance(answer := await self.receive(), ResponseFrame):
            pass
        if not answer.ok:
            error = error_of(answer.error)
            if isinstance(error, RefusedError):
                raise RefusedError(f"Cannot connect to {dialling}: {error}", error.details)
            raise error
        self.hello = read(answer.payload, Hello)


@asynccontextmanager
async def open_link(dialling: Dialling) -> AsyncIterator[Link]:
    """Connect and log in. Raises `UnavailableError` for a failure that another try may not have."""
    what = "Cannot reach"
    try:
        with trio.fail_after(dialling.timeout_seconds) as connecting:
            async with _open_socket(dialling) as socket:
                link = Link(socket)
                await link.shake_hands(dialling)
                connecting.deadline, what = math.inf, "Lost"
                yield link
    except _FAILURES as error:
        raise NoAnswerError(f"{what} {dialling}: {_why(error)}.") from error


@asynccontextmanager
async def _open_socket(dialling: Dialling) -> AsyncIterator[WebSocketConnection]:
    """The stream is opened here because trio-websocket leaks its own when a handshake fails."""
    url = urlsplit(dialling.url)
    assert url.hostname
    stream: trio.abc.Stream
    if url.scheme == "wss":
        tls = dialling.tls or await trio.to_thread.run_sync(client_context, os.environ)
        stream = await trio.open_ssl_over_tcp_stream(
            url.hostname, url.port or 443, https_compatible=True, ssl_context=tls
        )
    else:
        stream = await trio.open_tcp_stream(url.hostname, url.port or 80)
    try:
        if isinstance(stream, trio.SSLStream):
            await stream.do_handshake()
        incoming = _Incoming(stream)
        async with open_services() as nursery:
            socket = await wrap_client_stream(
                nursery,
                trio.StapledStream(stream, incoming),  # type: ignore[arg-type]
                dialling.host,
                urlunsplit(("", "", url.path or "/", url.query, "")),
                max_message_size=frames.MAX_BUFFERED_BYTES,
                receive_buffer_size=_READ_BYTES,
            )
            incoming.upgraded = True
            yield socket
            with trio.move_on_after(GOODBYE_SECONDS):
                await socket.aclose()
    finally:
        await trio.aclose_forcefully(stream)


class _Incoming(trio.abc.ReceiveStream):
    """Reports a hang-up during the HTTP upgrade, which trio-websocket would wait out."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self.upgraded = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        with suppress(trio.BrokenResourceError):
            if data := await self._stream.receive_some(max_bytes):
                return data
        if not self.upgraded:
            raise ConnectionClosed(None)
        return b""

    async def aclose(self) -> None:
        await self._stream.aclose()


def _why(error: BaseException) -> str:
    match error:
        case ConnectionRejected():
            return f"it answered HTTP {error.status_code}"
        case ConnectionClosed(reason=closed) if closed and closed.reason:
            return f"it hung up ({closed.reason})"
        case ConnectionClosed():
            return "it hung up"
        case h11.ProtocolError():
            return "it does not speak HTTP"
        case trio.TooSlowError():
            return "it did not answer in time"
        case BaseExceptionGroup():
            return _why(error.exceptions[0])
        case _ if error.__cause__:
            return _why(error.__cause__)
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message})"
        case OSError(errno=int(number)) if type(error).__module__ == "builtins":
            return os.strerror(number)
    return str(error)
