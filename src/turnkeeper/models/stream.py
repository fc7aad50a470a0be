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
        self.dialect = dialect
        self._transport = transport
        self.silence_seconds = dialect.endpoint.silence_seconds
        self.streams = 0
        """How many calls are under way."""

    async def call(self, body: bytes, on_text: Callable[[str], None]) -> Reply | Fault:
        reply, response = Reply(), None
        self.streams += 1
        try:
            with trio.move_on_after(self.silence_seconds) as deadline:
                response = await self._transport.send(self.dialect.chat_route, body)
                if response.status >= 300:
                    return await _refusal(response)
                if fault := await _Reading(self, response, reply, on_text, deadline).to_end():
                    return fault
        except TransportError as error:
            if not reply.ending:
                kind: ModelFault = "server_error" if response else "unreachable"
                return Fault(kind, str(error), waiting_helps=error.waiting_helps)
        finally:
            self.streams -= 1
            if response:
                await response.release()
        if reply.ending:
            return reply
        if deadline.cancelled_caught:
            return Fault("timeout", f"nothing came for {self.silence_seconds:g} s")
        return Fault("server_error", "the stream ended before the reply was complete")

    async def ask_window(self) -> int | None:
        """The context window that the server says it has. Many do not say."""
        with trio.move_on_after(_WINDOW_SECONDS):
            try:
                response = await self._transport.send(self.dialect.window_route, b"")
                try:
                    return self.dialect.read_window(await _document(response, b""))
                finally:
                    await response.release()
            except (TransportError, msgspec.DecodeError, UnicodeDecodeError):
                pass
        return None


class _Reading:
    """The reading of one answer into `reply`. It moves `deadline` on while the model speaks."""

    def __init__(
        self,
        streamer: Streamer,
        response: Response,
        reply: Reply,
        on_text: Callable[[str], None],
        deadline: trio.CancelScope,
    ) -> None:
        self._streamer, self._dialect, self._response = streamer, streamer.dialect, response
        self._reply, self._on_text, self._deadline = reply, on_text, deadline
        self._framing = self._dialect.framing()
        self._received = self._reads = 0
        self._has_text = self._is_over = False
        self._fault: Fault | None = None

    async def to_end(self) -> Fault | None:
        response = self._response
        data = await _first_bytes(response)
        if isinstance(self._framing, ServerSentEvents) and data[:1] in b"{[<":
            return self._take_document(await _document(response, data))
        self._began_at = trio.current_time()
        seconds = self._take(data)
        while not self._is_over:
            if seconds:
                await response.gather(seconds, self._take)
            if not self._is_over:
                seconds = self._take(await response.read())
        return self._fault

    def _take_document(self, body: bytes) -> Fault | None:
        if (fault := self._take_events([body], is_last=False)) or self._reply.ending:
            return fault
        return classify(None, body.decode(errors="replace"), self._response.headers)

    def _take(self, data: bytes) -> float:
        """A `Take`, for which `b""` is the end of the body."""
        reply = self._reply
        events = [] if reply.closed else self._framing.feed(data)
        self._fault = self._take_events(events, is_last=not data)
        self._received += len(data)
        if self._fault or not data or (reply.closed and self._response.exhausted):
            self._is_over = True
        elif self._received > MAX_STREAM_BYTES:
            text = f"its reply is over {MAX_STREAM_BYTES >> 20} MB"
            self._fault, self._is_over = Fault("server_error", text, waiting_helps=False), True
        elif events:  # A comment shows that the server is there, not that the model is.
            return self._plan_next_read(is_burst=len(data) >= _BURST_BYTES)
        return 0

    def _take_events(self, events: list[bytes], *, is_last: bool) -> Fault | None:
        dialect, reply = self._dialect, self._reply
        for event in dialect.read_text(events, reply):
            try:
                dialect.read(event, reply)
            except (ErrorEvent, msgspec.DecodeError) as error:
                return _bad_event(event, error, cut_short=is_last)
        if reply.fresh_text:
            text = "".join(reply.fresh_text)
            reply.fresh_text.clear()
            self._on_text(text)
            self._has_text = True
        return None

    def _plan_next_read(self, *, is_burst: bool) -> float:
        """Move the deadline, and return how long the next piece should gather."""
        reply, deadline, now = self._reply, self._deadline, trio.current_time()
        self._reads += 1
        patience = _GOODBYE_SECONDS if reply.closed else self._streamer.silence_seconds
        seconds = gather_seconds(
            now - self._began_at, self._reads, self._streamer.streams, has_text=self._has_text
        )
        if reply.ending or is_burst or not seconds:
            deadline.deadline = now + patience
            return 0
        if deadline.deadline < now + seconds + patience:
            deadline.deadline = now + seconds + patience * _SILENCE_SLACK
        return seconds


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
