"""A plain HTTP request to a gateway on memory streams."""

from typing import NamedTuple


class Response(NamedTuple):
    status: int
    headers: dict
    text: str


async def fetch(site, path, address="127.0.0.1", **headers):
    stream = site.dial(address)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    await stream.send_all(
        f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{lines}\r\n".encode()
    )
    head, _, body = b"".join([data async for data in stream]).decode().partition("\r\n\r\n")
    await stream.aclose()
    first, *rest = head.split("\r\n")
    return Response(int(first.split()[1]), dict(line.split(": ", 1) for line in rest), body)
