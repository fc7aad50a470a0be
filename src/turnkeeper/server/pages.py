"""The HTTP request that opens every connection, and the pages that are not the WebSocket."""

from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

from turnkeeper import jsontext
from turnkeeper.access.auth import Authenticator
from turnkeeper.access.origin import RemotePeer
from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.hub import Hub
from turnkeeper.server import console

MAX_HEAD_BYTES = 16 * 1024


class HttpRequest(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]
    """Names are in lower case, and the values of a repeated one are joined by commas."""
    raw: bytes

    @property
    def is_upgrade(self) -> bool:
        return self.headers.get("upgrade", "").lower() == "websocket"


class Page(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "application/json"
    headers: Sequence[tuple[str, str]] = ()


def status_page(status: HTTPStatus, word: str | None = None) -> Page:
    fields = {"ok": status == HTTPStatus.OK, "status": word or status.phrase.lower()}
    return Page(status, jsontext.encode(fields))


def _live(hub: Hub, auth: Authenticator, request: HttpRequest, peer: RemotePeer) -> Page:
    return status_page(HTTPStatus.OK, "live")


def _ready(hub: Hub, auth: Authenticator, request: HttpRequest, peer: RemotePeer) -> Page:
    if hub.stopping:
        return status_page(HTTPStatus.SERVICE_UNAVAILABLE, "stopping")
    if not hub.runtime.storage.ownership.is_reachable:
        return status_page(HTTPStatus.SERVICE_UNAVAILABLE, "storage unreachable")
    return status_page(HTTPStatus.OK, "ready")


def _metrics(hub: Hub, auth: Authenticator, request: HttpRequest, peer: RemotePeer) -> Page:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    secret = credentials.encode("latin-1").strip().decode(errors="surrogateescape")
    try:
        auth.check_secret(peer, secret if scheme.lower() == "bearer" else "")
    except InvalidRequestError as error:
        refusal = status_page(HTTPStatus.UNAUTHORIZED, str(error))
        return refusal._replace(headers=[("WWW-Authenticate", "Bearer")])
    from turnkeeper.server import metrics

    return Page(HTTPStatus.OK, metrics.exposition(hub), metrics.CONTENT_TYPE)


def _console(hub: Hub, auth: Authenticator, request: HttpRequest, peer: RemotePeer) -> Page:
    return Page(HTTPStatus.OK, *console.files()[request.path], console.HEADERS)


PAGES: dict[str, Callable[[Hub, Authenticator, HttpRequest, RemotePeer], Page]] = {
    "/healthz": _live,
    "/readyz": _ready,
    "/metrics": _metrics,
}


def page_for(hub: Hub, auth: Authenticator, request: HttpRequest, peer: RemotePeer) -> Page:
    has_console = hub.runtime.config.gateway.control_ui.enabled
    if request.path not in PAGES and not (has_console and request.path in console.files()):
        return status_page(HTTPStatus.NOT_FOUND)
    if request.method not in ("GET", "HEAD"):
        return status_page(HTTPStatus.METHOD_NOT_ALLOWED)
    return PAGES.get(request.path, _console)(hub, auth, request, peer)


async def read_request(stream: trio.abc.Stream) -> HttpRequest | None:
    """`None` if the client leaves first, or sends what is not HTTP and has been told so."""
    parser, raw = h11.Connection(h11.SERVER, MAX_HEAD_BYTES), bytearray()
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            data = await stream.receive_some(4096)
            raw += data
            parser.receive_data(bytes(data))
    except h11.RemoteProtocolError as error:
        await send_page(stream, status_page(HTTPStatus(error.error_status_hint)))
        return None
    if not isinstance(event, h11.Request):
        return None
    values: dict[str, list[str]] = {}
    for name, value in event.headers:
        values.setdefault(name.decode(), []).append(value.decode("latin-1"))
    headers = {name: ", ".join(each) for name, each in values.items()}
    path = event.target.decode().partition("?")[0]
    return HttpRequest(event.method.decode(), path, headers, bytes(raw))


async def send_page(stream: trio.abc.Stream, page: Page, *, with_body: bool = True) -> None:
    more = "".join(f"{name}: {value}\r\n" for name, value in page.headers)
    head = (
        f"HTTP/1.1 {page.status.value} {page.status.phrase}\r\n"
        f"Content-Type: {page.content_type}\r\nContent-Length: {len(page.body)}\r\n{more}"
        "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
    )
    await stream.send_all(head.encode() + (page.body if with_body else b""))
