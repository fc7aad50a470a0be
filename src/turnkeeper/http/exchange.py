"""One ASGI request and its response."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, MutableMapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

import trio

from turnkeeper import jsontext
from turnkeeper.access.share import Line
from turnkeeper.errors import InvalidRequestError
from turnkeeper.tasks import open_services

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
AsgiApp = Callable[[Scope, Receive, Send], Awaitable[None]]

BODY_SECONDS = 120
KEEP_ALIVE_SECONDS = 15
"""A silent stream gets a comment this often, so that proxies do not close it."""

_ALWAYS = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))


class HttpError(InvalidRequestError):
    """A refusal that has an HTTP status of its own."""

    def __init__(self, status: HTTPStatus, message: str, kind: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


def headers_of(pairs: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Headers by lower-case name. The values of a repeated one are joined by commas."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in pairs:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="surrogateescape")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _server_sent(values: Iterable[object]) -> bytes:
    """Each value as one server-sent event of JSON, which has no line break to escape."""
    return b"".join([b"data: %b\n\n" % jsontext.encode(value) for value in values])


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.method: str = scope["method"]
        # A host that mounts the app leaves its prefix on the path.
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.headers = headers_of(scope["headers"])
        self.body = b""
        """Set by `read_body`."""
        self.has_responded = False
        """True once the status has been sent, so that an error can no longer change it."""
        self._response_headers = list(_ALWAYS)
        self._wrote_at = -math.inf

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope.get("query_string", b"").decode("latin-1")))

    @property
    def bearer(self) -> str:
        """The secret in the `Authorization` header, or `""`."""
        scheme, _, secret = self.headers.get("authorization", "").partition(" ")
        return secret.strip() if scheme.lower() == "bearer" else ""

    async def read_body(self, max_bytes: int, line: Line | None = None) -> None:
        """Read at the pace of an end user's `line`.

        Raises `HttpError` for a body that is too large, too slow or cut short.
        """
        declared = self.headers.get("content-length", "")
        size = int(declared) if declared.isascii() and declared.isdigit() else 0
        parts: list[bytes] = []
        received = 0
        with trio.move_on_after(BODY_SECONDS):
            while max(size, received) <= max_bytes:
                message = await self._receive()
                if message["type"] != "http.request":
                    raise HttpError(HTTPStatus.BAD_REQUEST, "The body was cut short.")
                parts.append(message.get("body", b""))
                received += len(parts[-1])
                if line:
                    await line.pace_bytes(len(parts[-1]))
                if not message.get("more_body") and received <= max_bytes:
                    # Some Windows programs start UTF-8 with a byte order mark.
                    self.body = b"".join(parts).removeprefix(b"\xef\xbb\xbf")
                    if line:
                        line.end_message()
                    return
            why = f"A request's body has at most {max_bytes:,} bytes."
            raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)
        raise HttpError(HTTPStatus.REQUEST_TIMEOUT, f"The body took over {BODY_SECONDS} s.")

    def add_header(self, name: str, value: str) -> None:
        self._response_headers.append((name.encode(), value.encode("latin-1", "replace")))

    async def respond(self, status: int, body: bytes = b"", content_type: str = "") -> None:
        if status != HTTPStatus.NO_CONTENT:
            self.add_header("content-length", str(len(body)))
        await self._start(status, content_type)
        await self.write(body, is_last=True)

    async def respond_json(self, value: object, status: int = HTTPStatus.OK) -> None:
        await self.respond(status, jsontext.encode(value), "application/json")

    async def start_events(self) -> None:
        """Begin a response of server-sent events."""
        self.add_header("x-accel-buffering", "no")  # Or nginx would hold them back.
        await self._start(HTTPStatus.OK, "text/event-stream; charset=utf-8")

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def write_events(self, values: Sequence[object]) -> None:
        """Send each value as an event of JSON. With none, a long silence gets a comment."""
        now = trio.current_time()
        if values or now >= self._wrote_at + KEEP_ALIVE_SECONDS - 1:
            self._wrote_at = now
            await self.write(_server_sent(values) or b": keep-alive\n\n")

    async def end_events(self, values: Sequence[object]) -> None:
        await self.write(_server_sent(values) + b"data: [DONE]\n\n", is_last=True)

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[trio.Nursery]:
        """Cancel the block if the client leaves. Tasks in the nursery end with the block."""
        async with open_services() as nursery:
            nursery.start_soon(self._cancel_on_disconnect, nursery.cancel_scope)
            yield nursery

    async def _cancel_on_disconnect(self, scope: trio.CancelScope) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    async def _start(self, status: int, content_type: str) -> None:
        if content_type:
            self.add_header("content-type", content_type)
        self.has_responded = True
        start = {"status": int(status), "headers": self._response_headers}
        await self._send({"type": "http.response.start", **start})
