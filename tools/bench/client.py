"""The least WebSocket client that every gateway accepts."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Self
from uuid import uuid4

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from tools.bench.model import text_of
from tools.bench.script import Script, WrongAnswerError, expect

TOKEN = "only-for-the-benchmark"


class _Frame(msgspec.Struct):
    id: str = ""
    event: str = ""
    payload: msgspec.Raw = msgspec.Raw(b"null")
    error: Any = None


class _Chat(msgspec.Struct, rename="camel"):
    session_key: str
    state: str
    message: msgspec.Raw = msgspec.Raw()
    error_message: str | None = None
    delta_text: str = ""


_FRAME, _CHAT = msgspec.json.Decoder(_Frame), msgspec.json.Decoder(_Chat)


def key_of(session: str) -> str:
    return f"agent:main:{session}"


class Client:
    def __init__(self, socket: ClientConnection) -> None:
        self.waits_for_runs = False
        """OpenClaw 2026.7 parks a message that comes just after `final`; waiting is faster."""
        self._socket = socket
        self._awaited: dict[str, asyncio.Future[Any]] = {}  # By request id, or by session key.
        self._pieces: dict[str, list[str]] = {}  # Of the replies that are awaited, by session key.
        self._requests = 0
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, port: int, *, scoped: bool = False, token: str = TOKEN) -> Self:
        url = f"ws://127.0.0.1:{port}"
        socket = await connect(url, compression=None, max_size=None, ping_interval=None, proxy=None)
        await socket.recv()  # The challenge.
        client = cls(socket)
        try:
            await client.call(
                "connect",
                minProtocol=4,
                maxProtocol=4,
                auth={"token": token},
                role="operator",
                scopes=[f"operator.{scope}" for scope in ("admin", "read", "write")],
                caps=["session-scoped-events"] if scoped else [],
                client=dict(id="gateway-client", mode="backend", platform="linux", version="0"),  # noqa: C408
            )
        except BaseException:
            client.close()
            raise
        return client

    def close(self) -> None:
        self._reader.cancel()
        self._socket.transport.abort()

    async def call(self, method: str, **params: object) -> Any:
        self._requests += 1
        request = {"type": "req", "id": str(self._requests), "method": method, "params": params}
        response = self._await(str(self._requests))
        await self._socket.send(msgspec.json.encode(request), text=True)
        frame = await response
        if frame.error:
            raise WrongAnswerError(f"{method}: {frame.error}")
        return msgspec.json.decode(frame.payload)

    async def send(self, session: str, script: Script) -> str:
        """Returns the run's id, once the message is acknowledged."""
        run, key = str(uuid4()), key_of(session)
        await self.call("chat.send", sessionKey=key, message=script.message, idempotencyKey=run)
        return run

    async def turn(self, session: str, script: Script) -> float:
        began, ending = time.monotonic(), self._await(key_of(session))
        self._pieces[key_of(session)] = []
        run = await self.send(session, script)
        chat = await ending
        seconds = time.monotonic() - began
        expect(f"The end of {script.name} ({chat.error_message})", chat.state, "final")
        expect("The reply", text_of(msgspec.json.decode(chat.message)), script.reply)
        pieces = self._pieces.pop(key_of(session))
        if script.is_realistic:  # The final event has whatever the last delta left.
            streamed = "".join(pieces)
            script.check([*pieces, script.reply[len(streamed) :]])
        if self.waits_for_runs:
            await self.call("agent.wait", runId=run, timeoutMs=60_000)
        return seconds

    async def history(self, session: str, limit: int = 50) -> list[str]:
        page = await self.call("chat.history", sessionKey=key_of(session), limit=limit)
        return [text_of(message) for message in page["messages"]]

    def _await(self, name: str) -> asyncio.Future[Any]:
        future = self._awaited[name] = asyncio.get_running_loop().create_future()
        return future

    def _give(self, name: str, value: object) -> None:
        if (future := self._awaited.pop(name, None)) and not future.done():
            future.set_result(value)

    async def _read(self) -> None:
        with suppress(ConnectionClosed):
            while True:
                frame = _FRAME.decode(await self._socket.recv(decode=False))
                if not frame.event:
                    self._give(frame.id, frame)
                elif frame.event == "chat":
                    chat = _CHAT.decode(frame.payload)
                    if chat.state == "delta" and chat.session_key in self._pieces:
                        self._pieces[chat.session_key].append(chat.delta_text)
                    # OpenClaw ends a queued run with an empty `final`, and replies in another.
                    if chat.state in ("error", "aborted") or (
                        chat.state == "final" and chat.message
                    ):
                        self._give(chat.session_key, chat)
        for future in self._awaited.values():
            if not future.done():
                future.set_exception(ConnectionError("The gateway closed the connection."))
