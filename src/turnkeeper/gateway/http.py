"""The HTTP request that opens every connection, and the pages that are not the WebSocket."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

from turnkeeper import jsontext
from turnkeeper.gateway.hub import Hub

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


def status_page(status: HTTPStatus, word: str | None = None) -> Page:
    fields = {"ok": status == HTTPStatus.OK, "status": word or status.phrase.lower()}
    return Page(status, jsontext.encode(fields))


def _live(hub: Hub, request: HttpRequest) -> Page:
    return status_page(HTTPStatus.OK, "live")


def _ready(hub: Hub, request: HttpRequest) -> Page:
    if hub.stopping:
        return status_page(HTTPStatus.SERVICE_UNAVAILABLE, "stopping")
    return status_page(HTTPStatus.OK, "ready")


PAGES: dict[str, Callable[[Hub, HttpRequest], Page]] = {"/healthz": _live, "/readyz": _ready}


def page_for(hub: Hub, request: HttpRequest) -> Page:
    if request.path not in PAGES:
        return status_page(HTTPStatus.NOT_FOUND)
    if request.method not in ("GET", "HEAD"):
        return status_page(HTTPStatus.METHOD_NOT_ALLOWED)
    return PAGES[request.path](hub, request)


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
    head = (
        f"HTTP/1.1 {page.status.value} {page.status.phrase}\r\n"
        f"Content-Type: {page.content_type}\r\nContent-Length: {len(page.body)}\r\n"
        "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
    )
    await stream.send_all(head.encode() + (page.body if with_body else b""))
