"""A gateway on memory streams, and a client that sends whatever a test likes."""

import json
from contextlib import asynccontextmanager
from itertools import count

import trio
import trio.testing
from wsproto import ConnectionType, WSConnection, events

from turnkeeper.access.auth import Authenticator
from turnkeeper.http.app import open_app
from turnkeeper.methods.hub import open_hub
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.frames import ADMIN
from turnkeeper.server.connections import Connections
from turnkeeper.tasks import open_services

TOKEN = "test-token"
CLIENT = {"id": "test", "version": "1", "platform": "linux", "mode": "backend"}


class ClosedError(Exception):
    def __init__(self, code):
        self.code = code


class Peer:
    """It reads only when asked to. `seen` has every frame that it has read."""

    def __init__(self, stream):
        self.stream, self.seen = stream, []
        self.socket = WSConnection(ConnectionType.CLIENT)
        self._ids, self._parts = count(1), []

    async def open(self, headers=None):
        extra = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        await self.put(events.Request("127.0.0.1:18789", "/", extra_headers=extra))
        return await self.receive()

    async def log_in(self, **params):
        usual = {"minProtocol": 4, "maxProtocol": 4, "client": CLIENT, "scopes": [ADMIN]}
        return await self.ask("connect", **{**usual, "auth": {"token": TOKEN}, **params})

    async def put(self, event):
        await self.stream.send_all(self.socket.send(event))

    async def say(self, frame):
        await self.put(events.TextMessage(frame if isinstance(frame, str) else json.dumps(frame)))

    async def post(self, method, /, **params):
        request_id = str(next(self._ids))
        await self.say({"type": "req", "id": request_id, "method": method, "params": params})
        return request_id

    async def receive(self):
        with trio.fail_after(20):
            while True:
                for event in self.socket.events():
                    if isinstance(event, events.CloseConnection):
                        raise ClosedError(event.code)
                    if isinstance(event, events.RejectConnection):
                        raise ClosedError(event.status_code)
                    if isinstance(event, events.Pong):
                        return event
                    if isinstance(event, events.TextMessage):
                        self._parts.append(event.data)
                        if event.message_finished:
                            self.seen.append(json.loads("".join(self._parts)))
                            self._parts.clear()
                            return self.seen[-1]
                self.socket.receive_data(await self.stream.receive_some() or None)

    async def until(self, wanted):
        """The first such frame, whether it has been read or is yet to come."""
        frame = next(filter(wanted, self.seen), None)
        while frame is None or not wanted(frame):
            frame = await self.receive()
        return frame

    async def response(self, request_id):
        return await self.until(lambda frame: frame.get("id") == request_id)

    async def ask(self, method, /, **params):
        return await self.response(await self.post(method, **params))

    async def call(self, method, /, **params):
        response = await self.ask(method, **params)
        assert response["ok"], response
        return response["payload"]

    async def refusal(self, method, /, **params):
        response = await self.ask(method, **params)
        assert not response["ok"], response
        return response["error"]["message"]

    async def send(self, message, run_id="r", key="main", **params):
        params |= {"sessionKey": key, "message": message, "idempotencyKey": run_id}
        return await self.call("chat.send", **params)

    async def ended(self, run_id="r"):
        def is_last(frame):
            payload = frame["payload"] if frame.get("event") == "chat" else {}
            return payload.get("runId") == run_id and payload["state"] != "delta"

        return (await self.until(is_last))["payload"]

    async def turn(self, message, run_id="r", key="main", **params):
        await self.send(message, run_id, key, **params)
        return await self.ended(run_id)

    async def events(self, name):
        """All that have come, once things have settled."""
        await trio.sleep(1)
        await self.ask("chat.metadata")
        return [frame["payload"] for frame in self.seen if frame.get("event") == name]

    async def history(self, key="main"):
        return list(map(text_of, (await self.call("chat.history", sessionKey=key))["messages"]))

    async def close_code(self):
        try:
            while True:
                await self.receive()
        except ClosedError as closed:
            return closed.code


class Site:
    def __init__(self, hub, nursery, authenticator, app, limit):
        self.hub, self.runtime, self._nursery = hub, hub.runtime, nursery
        self.connections = Connections(hub, authenticator, app, nursery, limit)

    def dial(self, address="127.0.0.1", pair=trio.testing.memory_stream_pair):
        ours, theirs = pair()
        self._nursery.start_soon(self.connections.serve, theirs, address)
        return ours

    async def stranger(self, address="127.0.0.1", headers=None, **options):
        peer = Peer(self.dial(address, **options))
        await peer.open(headers)
        return peer

    async def connect(self, **params):
        peer = await self.stranger()
        assert (await peer.log_in(**params))["ok"]
        return peer


@asynccontextmanager
async def serving(world, config=None, *, credential=None, limit=100, **options):
    async with world.open(config, drain_seconds=0, **options) as runtime:
        authenticator = Authenticator(runtime, credential or Credential("token", TOKEN))
        async with (
            open_hub(runtime) as hub,
            open_app(hub, authenticator) as app,
            open_services() as nursery,
        ):
            yield Site(hub, nursery, authenticator, app, limit)


@asynccontextmanager
async def connected(world, config=None, **options):
    async with serving(world, config, **options) as site:
        yield await site.connect()


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)
