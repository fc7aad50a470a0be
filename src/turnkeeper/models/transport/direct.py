"""HTTP/1.1 as httptools on a socket: far cheaper for each chunk than a general client."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial

import httptools
import trio

from turnkeeper.models.providers import Endpoint
from turnkeeper.models.transport.channel import Channel, open_channel
from turnkeeper.models.transport.compression import decompressed
from turnkeeper.models.transport.exchange import (
    CONNECT_SECONDS,
    MAX_IDLE_CONNECTIONS,
    MAX_IDLE_SECONDS,
    Response,
    Route,
    Take,
    Tls,
    TransportError,
    connection_failure,
)
from turnkeeper.models.transport.poller import Poller

_MAX_GATHERED_BYTES = 65_536
_MAX_FRAMING_BYTES = 262_144
"""How much may arrive that is not body: headers, trailers and chunk lines."""


class DirectTransport:
    """Connections to one server. The idle ones wait on a stack, so taking one costs nothing."""

    def __init__(self, endpoint: Endpoint, tls: Tls, poller: Poller) -> None:
        self._endpoint = endpoint
        self._tls = tls
        self._poller = poller
        self._heads: dict[Route, bytes] = {}
        self._idle: deque[tuple[float, _Connection]] = deque()
        self._closed = False

    async def send(self, route: Route, body: bytes) -> Response:
        request = b"%b%d\r\n\r\n%b" % (self._head(route), len(body), body)
        self._drop_idle(since=trio.current_time() - MAX_IDLE_SECONDS)
        if self._idle:
            _, connection = self._idle.pop()
            try:
                return await connection.exchange(request)
            except TransportError:
                if connection.status:
                    raise
                # The server had closed it while it was idle.
        return await (await self._connect()).exchange(request)

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop()[1].close()

    def _head(self, route: Route) -> bytes:
        if (head := self._heads.get(route)) is None:
            headers = {"host": self._endpoint.authority, **dict(route.headers)}
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            head = f"{route.method} {route.target} HTTP/1.1\r\n{lines}content-length: ".encode()
            self._heads[route] = head
        return head

    def _drop_idle(self, since: float) -> None:
        while self._idle and self._idle[0][0] < since:
            self._idle.popleft()[1].close()

    def _keep(self, connection: "_Connection") -> None:
        if self._closed or len(self._idle) >= MAX_IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append((trio.current_time(), connection))

    async def _connect(self) -> "_Connection":
        host, port = self._endpoint.host, self._endpoint.port
        context = await self._tls.context() if self._endpoint.scheme == "https" else None
        try:
            with trio.move_on_after(CONNECT_SECONDS):
                channel = await open_channel(host, port, context)
                return _Connection(channel, self._poller, self._keep)
        except OSError as error:
            raise connection_failure(error) from None
        raise TransportError(f"no connection was made within {CONNECT_SECONDS} s")


class _Connection:
    """One socket, which is also the response that it is carrying."""

    def __init__(
        self, channel: Channel, poller: Poller, keep: Callable[["_Connection"], None]
    ) -> None:
        self._channel = channel
        self._poller = poller
        self._keep = keep
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._begin()

    def _begin(self) -> None:
        self.status = 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._ended = False
        self._failure: Exception | None = None
        """It is raised once the body that came before it has been read."""
        self._reusable = False
        self._unread_bytes = 0
        """How much has arrived since the body was last taken."""

    @property
    def headers(self) -> Mapping[str, str]:
        return {k.decode("latin-1").lower(): v.decode("latin-1") for k, v in self._headers}

    @property
    def exhausted(self) -> bool:
        return self._ended and not self._body

    async def exchange(self, request: bytes) -> Response:
        self._begin()
        try:
            # A server may refuse a large request, and hang up, before it has read it all.
            with suppress(OSError):
                await self._channel.send(request)
            while not self.status:
                await self._receive()
        except BaseException:
            self.close()
            raise
        return decompressed(self)

    async def gather(self, seconds: float, take: Take | None = None) -> None:
        if not self._ended and not self._failure:
            pass_on = partial(self._pass_on, take, copy_context())
            await self._poller.poll(self._channel.fd, self._receive_nowait, pass_on, seconds)

    async def read(self) -> bytes:
        while not self._body and not self._ended:
            await self._receive()
        return self._take_body()

    async def release(self) -> None:
        if self._reusable and self.exhausted and not self._failure:
            self._keep(self)
        else:
            self.close()

    def close(self) -> None:
        self._channel.close()

    def _take_body(self) -> bytes:
        data = b"".join(self._body)
        self._body.clear()
        self._unread_bytes = 0
        return data

    def _pass_on(self, take: Take | None, context: Context) -> float:
        """Another task may call this, so `take` gets the reader's context, and errors go there."""
        try:
            return context.run(take, self._take_body()) if take and self._body else 0
        except Exception as error:
            self._failure = error
            return 0

    async def _receive(self) -> None:
        if self._failure:
            raise self._failure
        if self._unread_bytes > _MAX_FRAMING_BYTES:
            raise TransportError("its headers are too long", waiting_helps=False)
        try:
            await self._channel.wait_readable()
        except OSError as error:
            raise connection_failure(error) from None
        self._receive_nowait()

    def _receive_nowait(self) -> bool:
        """Take in what has arrived. Returns whether the reader should have it without delay."""
        try:
            if (data := self._channel.receive_nowait()) is None:
                return self._channel.has_ended_tls
            self._parser.feed_data(data)
        except OSError as error:
            self._failure = connection_failure(error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._failure = TransportError("its answer is not valid HTTP", waiting_helps=False)
        else:
            if data:
                self._unread_bytes += len(data)
                is_much = self._unread_bytes > _MAX_GATHERED_BYTES
                return self._ended or is_much or self._channel.has_ended_tls
            if self.status:
                self._ended = True  # Only the reader can tell whether the body is whole.
            else:
                self._failure = TransportError("it closed the connection without answering")
        return True

    # What follows, and `on_body`, is called by the parser.

    def on_message_begin(self) -> None:
        if self._ended:
            raise TransportError("it answered twice")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # A 1xx precedes the answer.
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self._ended = True
            self._reusable = self._parser.should_keep_alive()
