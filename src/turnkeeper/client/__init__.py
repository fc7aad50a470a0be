"""A WebSocket client for a gateway. It reconnects, and loses and repeats nothing when it does.

async with turnkeeper.client.connect("ws://127.0.0.1:18789", token=token) as client:
    run = await client.send("main", "hello")
    print((await run.reply()).text)
"""

from turnkeeper.client.client import Client, connect
from turnkeeper.client.errors import FellBehindError, NoAnswerError, ProtocolError, RefusedError
from turnkeeper.client.payloads import Event, Hello, History, Message

__all__ = [
    "Client",
    "Event",
    "FellBehindError",
    "Hello",
    "History",
    "Message",
    "NoAnswerError",
    "ProtocolError",
    "RefusedError",
    "connect",
]
