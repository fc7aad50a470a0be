"""The mock model: OpenAI's streamed chat completions on loopback, plain and over TLS.

It shares the cores with what is measured, so it decodes only the end of a request and sends
chunks that were encoded at start. Run with a folder, it prints its two ports.
"""

import asyncio
import ssl
import sys
import time
from pathlib import Path
from typing import Any, cast

import httptools
import msgspec
import trustme
import uvloop

from tools.bench.script import WORDS, Script
from tools.bench.shop import FOUND, TEN_TOOLS

AUTHORITY = "authority.pem"
SUMMARY_LOG = "summaries.log"
"""Each line has the monotonic times at which a summary starts and ends."""
SLOW_SUMMARY_SECONDS = 5
BYTES_PER_TOKEN = 4
REALISTIC_TOKENS = 8000

_OK = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class _Request(msgspec.Struct):
    model: str
    messages: list[msgspec.Raw]
    tools: list[msgspec.Raw] | None = None


def _event(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _chunk(**fields: object) -> bytes:
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    return _event(msgspec.json.encode(head | fields))


def _delta(finish: str | None = None, **delta: object) -> bytes:
    return _chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])


_WORD_CHUNKS = {word: _delta(content=f" {word}") for word in set(WORDS)}


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _last_script(request: _Request) -> tuple[Script, bool]:
    """The newest user message's script, and whether a tool has answered since."""
    answered = False
    for raw in reversed(request.messages):
        message = msgspec.json.decode(raw)
        answered |= message["role"] == "tool"
        if message["role"] == "user" and (script := Script.find(text_of(message))):
            return script, answered
    raise ValueError("No message has a script.")


def answer(body: bytes) -> tuple[list[bytes], float]:
    """The pieces of a response, and the seconds between them."""
    request = msgspec.json.decode(body, type=_Request)
    finish = "stop"
    if request.model.endswith("summary"):
        chunks = [_delta(role="assistant", content="The user spoke of orders and of a garden.")]
        pause = SLOW_SUMMARY_SECONDS if request.model == "slow-summary" else 0.0
    else:
        script, answered = _last_script(request)
        if len(request.messages) <= 2 * script.earlier:
            raise ValueError(f"The request lacks some of its {script.earlier} earlier turns.")
        if script.is_realistic:
            _check_realistic(request, answered)
        pause = script.pace_ms / 1000
        if script.calls_tool and not answered:
            finish, chunks = "tool_calls", [_tool_calls(request, script)]
        else:
            chunks = [_delta(role="assistant", content=script.name)]
            chunks += map(_WORD_CHUNKS.__getitem__, script.reply_words)
    read, written = len(body) // BYTES_PER_TOKEN, len(chunks)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    end = _delta(finish) + _chunk(choices=[], usage=usage) + _event(b"[DONE]") + b"0\r\n\r\n"
    return [_OK + chunks[0], *chunks[1:], end], pause


def _check_realistic(request: _Request, answered: bool) -> None:
    if sum(map(len, request.messages)) < REALISTIC_TOKENS * BYTES_PER_TOKEN:
        raise ValueError(f"The request has under {REALISTIC_TOKENS:,} tokens of messages.")
    if len(request.tools or ()) < len(TEN_TOOLS):
        raise ValueError("The request offers under ten tools.")
    if answered and FOUND.encode() not in bytes(request.messages[-1]):
        raise ValueError("The request does not end with the tool's result.")


def _tool_calls(request: _Request, script: Script) -> bytes:
    """They call `look_up`, under any prefix, or else the first tool on offer."""
    if not request.tools:
        raise ValueError("The request offers no tool.")
    offered = next((raw for raw in request.tools if b'look_up"' in bytes(raw)), request.tools[0])
    tool = msgspec.json.decode(offered)["function"]
    parameters, calls = tool["parameters"].get("properties", ()), []
    for index in range(1 + script.more_calls):
        known = {"query": f"{script.reply_words[0]} {index}", "task": Script("task").message}
        arguments = msgspec.json.encode({name: known[name] for name in parameters if name in known})
        function = {"name": tool["name"], "arguments": arguments.decode()}
        call_id = f"call{time.monotonic_ns()}{index}"
        calls.append({"index": index, "id": call_id, "type": "function", "function": function})
    return _delta(role="assistant", tool_calls=calls)


class _Connection(asyncio.Protocol):
    def __init__(self, folder: Path) -> None:
        self._folder, self._parser = folder, httptools.HttpRequestParser(self)
        self._url = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        url, body, self._url, self._body = self._url, b"".join(self._body), b"", []
        if url.startswith(b"/silent/"):
            return
        try:
            pieces, pause = answer(body)
        except ValueError as error:
            why = msgspec.json.encode({"error": {"message": str(error)}})
            head = b"HTTP/1.1 400 Bad Request\r\ncontent-length: %d\r\n\r\n" % len(why)
            self._transport.write(head + why)
            return
        now = time.monotonic()
        if pause == SLOW_SUMMARY_SECONDS:
            with open(self._folder / SUMMARY_LOG, "a") as log:
                print(now, now + pause, file=log)
        self._drip(pieces[::-1] if pause else [b"".join(pieces)], now, pause)

    def _drip(self, rest: list[bytes], due: float, pause: float) -> None:
        """Each piece has its own due time, so one that is late does not delay the others."""
        if not self._transport.is_closing():
            self._transport.write(rest.pop())
            if rest:
                wait = due + pause - time.monotonic()
                asyncio.get_running_loop().call_later(wait, self._drip, rest, due + pause, pause)


async def _serve(folder: Path) -> None:
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / AUTHORITY)
    listen = asyncio.get_running_loop().create_server
    servers = [
        await listen(lambda: _Connection(folder), "127.0.0.1", 0, backlog=4096, ssl=context)
        for context in (None, tls)
    ]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(Path(sys.argv[1])))
