"""One HTTP request to a model, and the reading of its answer. Every API goes through here."""

from codecs import BOM_UTF8
from collections.abc import Callable

import msgspec
import trio

from turnkeeper.errors import ModelFault
from turnkeeper.models.classify import Fault, classify
from turnkeeper.models.dialects.dialect import Dialect
from turnkeeper.models.framing import ServerSentEvents
from turnkeeper.models.gathering import gather_seconds
from turnkeeper.models.reply import ErrorEvent, Reply
from turnkeeper.models.transport.exchange import Response, Transport, TransportError

MAX_STREAM_BYTES = 128 << 20
"""Each token of a reply comes wrapped in some 300 bytes."""
MAX_DOCUMENT_BYTES = 4 << 20
_GOODBYE_SECONDS = 0.25
"""How long the body's end may follow its last event, for the connection to be kept."""
_WINDOW_SECONDS = 2
_BURST_BYTES = 16_384
"""After a read this large, more is probably waiting, as when a cache replays a whole reply."""
_SILENCE_SLACK = 1.01
"""Moving a deadline is costly, so that of a flowing reply is set a little late, and seldom."""


class Streamer:
    """The requests to one model."""

    def __init__(self, dialect: Dialect, transport: Transport) -> None:
        self._dialect = dialect
        self._transport = transport
        self._silence_seconds = dialect.endpoint.silence_seconds
        self._streams = 0

    async def call(self, body: bytes, on_text: Callable[[str], None]) -> Reply | Fault:
        reply, response = Reply(), None
        self._streams += 1
        try:
            with trio.move_on_after(self._silence_seconds) as deadline:
                response = await self._transport.send(self._dialect.chat_route, body)
                if response.status >= 300:
                    return await _refusal(response)
                if fault := await self._read(response, reply, on_text, deadline):
                    return fault
        except TransportError as error:
            if not reply.ending:
                kind: ModelFault = "server_error" if response else "unreachable"
                return Fault(kind, str(error), waiting_helps=error.waiting_helps)
        finally:
            self._streams -= 1
            if response:
                await response.release()
        if reply.ending:
            return reply
        if deadline.cancelled_caught:
            return Fault("timeout", f"nothing came for {self._silence_seconds:g} s")
        return Fault("server_error", "the stream ended before the reply was complete")

    async def ask_window(self) -> int | None:
        """The context window that the server says it has. Many do not say."""
        with trio.move_on_after(_WINDOW_SECONDS):
            try:
                response = await self._transport.send(self._dialect.window_route, b"")
                try:
                    return self._dialect.read_window(await _document(response, b""))
                finally:
                    await response.release()
            except (TransportError, msgspec.DecodeError, UnicodeDecodeError):
                pass
        return None

    async def _read(
        self,
        response: Response,
        reply: Reply,
        on_text: Callable[[str], None],
        deadline: trio.CancelScope,
    ) -> Fault | None:
        data = await _first_bytes(response)
        dialect, framing = self._dialect, self._dialect.framing()
        if is_document := isinstance(framing, ServerSentEvents) and data[:1] in b"{[<":
            events, data = [await _document(response, data)], b""
        else:
            events = framing.feed(data)
        received, reads, has_text, began_at = 0, 0, False, trio.current_time()
        while True:
            for event in dialect.read_text(events, reply):
                try:
                    dialect.read(event, reply)
                except (ErrorEvent, msgspec.DecodeError) as error:
                    return _bad_event(event, error, cut_short=not data and not is_document)
            if reply.fresh_text:
                text = "".join(reply.fresh_text)
                reply.fresh_text.clear()
                on_text(text)
                has_text = True
            if is_document and not reply.ending:
                return classify(None, events[0].decode(errors="replace"), response.headers)
            if not data or (reply.closed and response.exhausted):
                return None
            if (received := received + len(data)) > MAX_STREAM_BYTES:
                text = f"its reply is over {MAX_STREAM_BYTES >> 20} MB"
                return Fault("server_error", text, waiting_helps=False)
            if events:  # A comment shows that the server is there, not that the model is.
                now, reads = trio.current_time(), reads + 1
                patience = _GOODBYE_SECONDS if reply.closed else self._silence_seconds
                gather = gather_seconds(now - began_at, reads, self._streams, has_text=has_text)
                if reply.ending or not gather or len(data) >= _BURST_BYTES:
                    deadline.deadline = now + patience
                else:
                    if deadline.deadline < now + gather + patience:
                        deadline.deadline = now + gather + patience * _SILENCE_SLACK
                    await response.gather(gather)
            data = await response.read()
            events = [] if reply.closed else framing.feed(data)


async def _first_bytes(response: Response) -> bytes:
    """The body's start, past a byte-order mark and the blanks with which OpenRouter waits."""
    start = b""
    while data := await response.read():
        start = (start + data).removeprefix(BOM_UTF8).lstrip()
        if not BOM_UTF8.startswith(start):
            return start
    return b""


async def _document(response: Response, start: bytes) -> bytes:
    """A body that is not a stream, cut at the limit."""
    body = bytearray(start)
    while len(body) < MAX_DOCUMENT_BYTES and (data := await response.read()):
        body += data
    return bytes(body).removeprefix(BOM_UTF8)


async def _refusal(response: Response) -> Fault:
    headers = response.headers
    if response.status < 400:  # Following it would show the key to another host.
        place = headers.get("location", "another address").partition("?")[0]
        return Fault("unreachable", f"it redirects to {place}", response.status, None, False)
    body = await _document(response, b"")
    return classify(response.status, body.decode(errors="replace"), headers)


def _bad_event(event: bytes, error: Exception, *, cut_short: bool) -> Fault:
    text = event.decode(errors="replace").lstrip()
    if isinstance(error, ErrorEvent):
        return classify(None, str(error) or text)
    if text.startswith(('{"error"', "[")):  # Plain text in an error event, or Gemini's list.
        return classify(None, text)
    if text.startswith("<"):
        return Fault("unreachable", "it answered with a web page", waiting_helps=False)
    if cut_short or not text:
        return Fault("server_error", "the stream ended before the reply was complete")
    return Fault("server_error", f"its answer cannot be read ({error})")
