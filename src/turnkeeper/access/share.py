"""One end user's share of a gateway: connections, requests, and the time and memory that they take.

All tokens of one sender have one share. Past a quota, a request is refused. Below it, the gateway
only slows down a client that no person could be driving:

- Requests and bytes are read at a limited rate, after a burst.
- One large message arrives at a time, so that many connections hold no more memory than one.
- Reads are served one at a time, for a fifth of the time, and only while answers are being taken.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from turnkeeper.config.schema import EndUserQuota
from turnkeeper.runs.quota import Bucket, too_many_at_once

_MB = 1024 * 1024
_LARGE_BYTES = _MB // 4
_POLL_SECONDS = 0.02


class Share:
    def __init__(self, quota: EndUserQuota) -> None:
        self._quota = quota
        self._lines: set[Line] = set()
        self._uploader: Line | None = None
        self._in_flight = 0
        self._reader = trio.Lock()
        self._requests = Bucket(100, per_second=50)
        self._bytes = Bucket(16 * _MB, per_second=_MB)
        self._read_seconds = Bucket(0.25, per_second=0.2)

    @property
    def is_idle(self) -> bool:
        """Whether a new share would be the same as this one."""
        full_at = max(each.full_at for each in (self._requests, self._bytes, self._read_seconds))
        return not (self._lines or self._in_flight) and full_at <= trio.current_time()

    def connection(self, unsent_bytes: Callable[[], int] = lambda: 0) -> "Line":
        """Count a WebSocket, or an HTTP request, until the line is closed. Raises `QuotaError`."""
        if 0 < self._quota.connections <= len(self._lines):
            raise too_many_at_once("connections", "connections open")
        self._lines.add(line := Line(self, unsent_bytes))
        return line

    def check_requests(self) -> None:
        """Raise `QuotaError` if no more requests may start."""
        if 0 < self._quota.requests_in_flight <= self._in_flight:
            raise too_many_at_once("requestsInFlight", "requests waiting")

    def count_request(self, change: int) -> None:
        self._in_flight += change

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Wait for this user's next turn to read, and count the time that the block takes."""
        async with self._reader:
            await _pause(self._read_seconds.wait_for(0, trio.current_time()))
            while sum(line.unsent_bytes() for line in self._lines) > _MB:  # noqa: ASYNC110
                await trio.sleep(_POLL_SECONDS)
            started = trio.current_time()
            try:
                yield
            finally:
                self._read_seconds.take(trio.current_time() - started, started)


class Line:
    """One connection of a share. Its transport tells it of all that arrives."""

    def __init__(self, share: Share, unsent_bytes: Callable[[], int]) -> None:
        self._share, self.unsent_bytes = share, unsent_bytes
        self._message_bytes = 0

    def __enter__(self) -> "Line":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._share._lines.remove(self)
        self.end_message()

    async def pace_bytes(self, count: int) -> None:
        """Count a part of a message, and wait until the next part may be read."""
        share = self._share
        self._message_bytes += count
        await _pause(share._bytes.take(count, trio.current_time()))
        while self._message_bytes > _LARGE_BYTES and share._uploader is not self:
            if share._uploader is None:
                share._uploader = self
            else:
                await trio.sleep(_POLL_SECONDS)

    def end_message(self) -> None:
        """The message is whole, or will never be."""
        self._message_bytes = 0
        if self._share._uploader is self:
            self._share._uploader = None

    async def pace_request(self) -> None:
        """Count a request, and wait until it may be looked at."""
        await _pause(self._share._requests.take(1, trio.current_time()))


async def _pause(seconds: float) -> None:
    if seconds:
        await trio.sleep(seconds)
