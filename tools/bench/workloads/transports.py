"""What a turn costs the gateway over each transport."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

import msgspec

from tools.bench.client import TOKEN, Client
from tools.bench.load import Turn, converse
from tools.bench.script import Script
from tools.bench.trial import Trial

SESSIONS = 32
ROUNDS = 3
# What Node's `fetch` sends, because parsing headers is part of the cost.
_HEAD = (
    "POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: keep-alive\r\n"
    f"content-type: application/json\r\nauthorization: Bearer {TOKEN}\r\naccept: */*\r\n"
    "accept-language: *\r\nsec-fetch-mode: cors\r\nuser-agent: node\r\n"
    "accept-encoding: gzip, deflate\r\ncontent-length: {length}\r\n\r\n"
)


async def http(trial: Trial) -> None:
    """The gateway's CPU for a streamed turn over HTTP, as a multiple of one over WebSocket."""
    await trial.prepare()
    (await trial.start_warm()).close()
    with ExitStack() as connections:
        users = Users(trial, connections)
        turns: dict[str, Turn] = {
            "WebSocket": users.over_websocket,
            "the AI SDK's stream": users.over_ai_sdk,
            "Chat Completions": users.over_completions,
        }
        cpu, counts = dict.fromkeys(turns, 0.0), dict.fromkeys(turns, 0)
        for number in range(ROUNDS * len(turns)):  # In turn, so that a slow spell hits them all.
            name, before = list(turns)[number % len(turns)], trial.cpu_seconds()
            seconds, sessions = trial.bench.seconds / ROUNDS, trial.size(SESSIONS)
            counts[name] += len(
                (await converse(turns[name], f"r{number}-", seconds, sessions)).samples
            )
            cpu[name] += trial.cpu_seconds() - before
    costs = {name: 1000 * cpu[name] / counts[name] for name in turns}
    for name, cost in costs.items():
        trial.record(f"CPU a turn, {name}", cost, "ms")
    for name in list(turns)[1:]:
        trial.record(f"CPU a turn, {name} to WebSocket", costs[name] / costs["WebSocket"], "x")


class Users:
    """Each session has a WebSocket to itself, as each user would. HTTP connections are reused."""

    def __init__(self, trial: Trial, connections: ExitStack) -> None:
        self._trial, self._connections = trial, connections
        self._sockets: dict[str, Client] = {}
        self._streams: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def over_websocket(self, session: str, script: Script) -> float:
        if session not in self._sockets:
            self._sockets[session] = await self._trial.connect(scoped=True)
        return await self._sockets[session].turn(session, script)

    async def over_ai_sdk(self, session: str, script: Script) -> float:
        parts = [{"type": "text", "text": script.message}]
        body = {"id": session, "messages": [{"id": script.name, "role": "user", "parts": parts}]}
        seconds, events = await self._post("/api/chat", body)
        script.check([event["delta"] for event in events if event["type"] == "text-delta"])
        return seconds

    async def over_completions(self, session: str, script: Script) -> float:
        body = {"user": session, "stream": True}
        body |= {"messages": [{"role": "user", "content": script.message}]}
        seconds, events = await self._post("/v1/chat/completions", body)
        script.check([event["choices"][0]["delta"].get("content", "") for event in events])
        return seconds

    async def _post(self, path: str, body: object) -> tuple[float, list[Any]]:
        if not self._streams:
            opened = await asyncio.open_connection("127.0.0.1", self._trial.port, limit=1 << 20)
            self._connections.callback(opened[1].close)
            self._streams.append(opened)
        reader, writer = stream = self._streams.pop()
        began, data = time.monotonic(), msgspec.json.encode(body)
        writer.write(_HEAD.format(path=path, length=len(data)).encode() + data)
        lines = (await reader.readuntil(b"\r\n0\r\n\r\n")).split(b"\n")
        self._streams.append(stream)
        events = [msgspec.json.decode(line[6:]) for line in lines if line.startswith(b"data: {")]
        return time.monotonic() - began, events
