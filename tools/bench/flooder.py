"""One end user who asks for all that they can. It prints how many requests were served and refused.

It is a process of its own, so that its work is not in the bystanders' timings.
"""

import asyncio
import base64
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from websockets.exceptions import WebSocketException

from tools.bench.client import Client
from tools.bench.script import Script, WrongAnswerError

PATTERN = "web:eve:*"
LONG, ALBUM = "web:eve:long", "web:eve:album"
"""Sessions that are there beforehand: a long one, and one with photos."""

Request = tuple[str, dict[str, Any]]


def photo() -> dict[str, str]:
    """As large as a phone's. Only its first bytes are a JPEG's."""
    return {"content": base64.b64encode(b"\xff\xd8\xff\xe0" + os.urandom(3_700_000)).decode()}


def _send(key: str, number: int, **more: object) -> Request:
    message = Script(f"eve.{number}").message
    return "chat.send", {
        "sessionKey": key,
        "message": message,
        "idempotencyKey": str(number),
        **more,
    }


_PHOTOS = [photo()]
FLOODS: dict[str, tuple[int, int, Callable[[int], Request]]] = {
    "sends": (8, 40, lambda n: _send(f"web:eve:{n % 8}", n)),
    "reads": (
        8,
        40,
        lambda n: ("chat.history", {"sessionKey": (LONG, ALBUM)[n % 2], "limit": 1000}),
    ),
    "searches": (8, 40, lambda n: ("sessions.search", {"key": LONG, "query": f"old.{n} the"})),
    "connections": (200, 1, lambda n: ("sessions.list", {"includeDerivedTitles": True})),
    "photos": (16, 2, lambda n: _send(ALBUM, n, attachments=_PHOTOS)),
    "new sessions": (8, 40, lambda n: _send(f"web:eve:new{n}", n)),
}
"""By name: the connections, the requests in flight on each, and the nth request."""


async def flood(port: int, token: str, name: str, seconds: float) -> Counter[str]:
    (connections, in_flight, request), numbers, counts = FLOODS[name], count(), Counter[str]()

    async def ask(client: Client) -> None:
        while True:
            method, params = request(next(numbers))
            try:
                await client.call(method, **params)
                counts["served"] += 1
            except WrongAnswerError:
                counts["refused"] += 1

    async def connect() -> None:
        while True:
            try:
                client = await Client.open(port, token=token)
            except (WrongAnswerError, OSError, WebSocketException):
                counts["refused"] += 1
                await asyncio.sleep(1)
            else:
                await asyncio.gather(*(ask(client) for _ in range(in_flight)))

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*(connect() for _ in range(connections)))
    return counts


if __name__ == "__main__":
    _, port, token, name, seconds = sys.argv
    done = asyncio.run(flood(int(port), token, name, float(seconds)))
    print(done["served"], done["refused"], flush=True)
    os._exit(0)  # Its connections are abandoned, as a flooder's would be.
