"""A server that does the handshake, and then only what a test tells it to."""

import json
import math
from contextlib import suppress

import trio
from trio_websocket import ConnectionClosed, wrap_server_stream

from turnkeeper.client import connect

MAIN = "agent:main:main"
TOKEN = "open-sesame"


class Peer:
    def __init__(self, socket, stream):
        self.socket, self.stream = socket, stream
        self.connect = None

    async def request(self):
        return json.loads(await self.socket.get_message())

    async def send(self, **frame):
        await self.socket.send_message(json.dumps(frame))

    async def answer(self, request, **payload):
        await self.send(type="res", id=request["id"], ok=True, payload=payload)

    async def refuse(self, request, code, message, **more):
        error = {"code": code, "message": message, **more}
        await self.send(type="res", id=request["id"], ok=False, error=error)

    async def event(self, name, **payload):
        await self.send(type="event", event=name, payload=payload)

    async def ack(self, request, status="started"):
        await self.answer(request, runId=request["params"]["idempotencyKey"], status=status)

    async def chat(self, run_id, state, text=None, key=MAIN, **more):
        if text is not None:
            more["message"] = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        await self.event("chat", runId=run_id, sessionKey=key, state=state, **more)

    async def cut(self):
        await self.stream.aclose()


class ScriptedGateway:
    def __init__(self):
        self.token = TOKEN
        self.hello = {"policy": {"tickIntervalMs": 10**9}}
        self.down = False
        self.attempts = []
        self._arrived, self._peers = trio.open_memory_channel(math.inf)

    def connect(self, **options):
        return connect(self.url, **{"token": TOKEN, **options})

    async def peer(self):
        """The next connection."""
        return await self._peers.receive()

    async def serve(self, task_status):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.url = f"ws://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        task_status.started()
        await trio.serve_listeners(self._greet, listeners)

    async def _greet(self, stream):
        self.attempts.append(trio.current_time())
        if self.down:
            return
        async with trio.open_nursery() as nursery:
            with suppress(ConnectionClosed):
                request = await wrap_server_stream(nursery, stream, message_queue_size=1000)
                peer = Peer(await request.accept(), stream)
                await peer.event("connect.challenge", nonce="n")
                hello = await peer.request()
                peer.connect = hello["params"]
                if peer.connect["auth"].get("token") != self.token:
                    details = {"code": "AUTH_TOKEN_MISMATCH"}
                    await peer.refuse(hello, "INVALID_REQUEST", "wrong token", details=details)
                    return
                await peer.answer(hello, type="hello-ok", protocol=4, **self.hello)
                self._arrived.send_nowait(peer)
