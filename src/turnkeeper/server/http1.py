"""HTTP/1.1 on one connection, served to an ASGI app. h11 does the parsing and the framing."""

from collections.abc import Callable, MutableMapping
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import h11
import trio

from turnkeeper.http.exchange import AsgiApp, Scope

MAX_HEAD_BYTES = 16 * 1024
STALL_SECONDS = 60

_READ_BYTES = 64 * 1024
_SLICE_BYTES = 256 * 1024
_DISCONNECT = {"type": "http.disconnect"}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Http1:
    """Call `next_request`, then `serve`, and again while that returns `True`."""

    def __init__(self, stream: trio.abc.Stream, address: str) -> None:
        self._stream, self._address = stream, address
        self._parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._unsent = b""
        """A response's head, which goes out with the first part of its body."""
        self._is_head = False
        self.raw = bytearray()
        """All that was read for the current request's head, for a protocol that takes over."""

    async def next_request(self) -> Scope | None:
        """The next request's scope. `None` if the client leaves, or has been told of bad HTTP."""
        self.raw = bytearray(self._parser.trailing_data[0])
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                data = await self._stream.receive_some(max(MAX_HEAD_BYTES + 1 - len(self.raw), 1))
                self.raw += data
                self._parser.receive_data(bytes(data))
        except h11.RemoteProtocolError as error:
            status = 400 if error.error_status_hint >= 500 else error.error_status_hint
            await self.refuse(HTTPStatus(status))
            return None
        if not isinstance(event, h11.Request):
            return None
        path, _, query = event.target.partition(b"?")
        self._is_head = event.method == b"HEAD"
        return {
            "type": "http",
            "method": event.method.decode(),
            "path": unquote(path.decode()),
            "query_string": query,
            "headers": event.headers.raw_items(),
            "client": (self._address, 0),
        }

    async def refuse(self, status: HTTPStatus, word: str | None = None) -> None:
        """Answer with `status` alone. The connection serves nothing more."""
        body = b'{"ok":false,"status":"%b"}' % (word or status.phrase.lower()).encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
        start = {"status": status.value, "headers": [*headers, ("connection", "close")]}
        await self._send({"type": "http.response.start", **start})
        await self._send({"type": "http.response.body", "body": body})

    async def serve(self, app: AsgiApp, scope: Scope, on_receive: Callable[[], None]) -> bool:
        """Have `app` answer the request. Returns whether the connection can take another.

        `on_receive` is called when the app asks for the body.
        """

        async def receive() -> MutableMapping[str, Any]:
            on_receive()
            return await self._receive()

        await app(scope, receive, self._send)
        if self._parser.our_state is self._parser.their_state is h11.DONE:
            self._parser.start_next_cycle()
            return True
        return False

    async def _receive(self) -> MutableMapping[str, Any]:
        parser, parts = self._parser, []
        if parser.their_state is not h11.SEND_BODY:
            return await self._wait_for_disconnect()
        if parser.they_are_waiting_for_100_continue:
            await self._write(parser.send(h11.InformationalResponse(status_code=100, headers=[])))
        try:
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Data):
                    parts.append(event.data)
                elif parts:
                    break
                else:
                    parser.receive_data(bytes(await self._stream.receive_some(_READ_BYTES)))
        except h11.RemoteProtocolError:
            return _DISCONNECT
        has_more = parser.their_state is h11.SEND_BODY
        return {"type": "http.request", "body": b"".join(parts), "more_body": has_more}

    async def _wait_for_disconnect(self) -> MutableMapping[str, Any]:
        """A client that sends its next request early is still there, and that request is kept."""
        try:
            while len(self._parser.trailing_data[0]) < _READ_BYTES:
                if not (data := await self._stream.receive_some(_READ_BYTES)):
                    return _DISCONNECT
                self._parser.receive_data(bytes(data))
        except trio.BrokenResourceError:
            return _DISCONNECT
        return await trio.sleep_forever()

    async def _send(self, message: MutableMapping[str, Any]) -> None:
        parser = self._parser
        if message["type"] == "http.response.start":
            status, headers = message["status"], message["headers"]
            if parser.their_state in (h11.SEND_BODY, h11.ERROR):  # The rest is never read.
                headers = [*headers, ("connection", "close")]
            response = h11.Response(status_code=status, headers=headers, reason=_PHRASES[status])
            self._unsent = parser.send(response)
            return
        data, self._unsent = self._unsent, b""
        if (body := message.get("body")) and not self._is_head:
            data += parser.send(h11.Data(body))
        if not message.get("more_body"):
            data += parser.send(h11.EndOfMessage())
        await self._write(data)

    async def _write(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            with trio.move_on_after(STALL_SECONDS) as stall:
                await self._stream.send_all(memoryview(data)[start : start + _SLICE_BYTES])
            if stall.cancelled_caught:
                raise trio.BrokenResourceError("The client has stopped reading.")
