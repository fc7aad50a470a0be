"""What waits to be sent to WebSocket clients, and the tasks that send it.

Invariants:

- Queuing never waits, so a client that reads slowly slows nobody.
- A connection has no task for writing while its socket takes all that it is given. Two tasks of
  the server's write for all such connections, and never wait for any of them.
- What a socket does not take at once goes to a task of that connection. Until the outbox is empty
  again, only that task writes, so bytes leave in order.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress

import trio

from turnkeeper.tasks import Sleeper, while_loop_is_busy

logger = logging.getLogger(__name__)

STALL_SECONDS = 60

_GATHER_SECONDS = 0.004
_SLICE_BYTES = 256 * 1024
_WRITES_PER_TURN = 64
_NOTHING = memoryview(b"")


class Writers:
    """The tasks that write for all of a server's connections. They run in `nursery`."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.at_once = _Writer(nursery, 0)
        self.gathering = _Writer(nursery, _GATHER_SECONDS)
        """For busy connections: it waits for a lull, so that more messages share a write."""


class _Writer:
    def __init__(self, nursery: trio.Nursery, gather_seconds: float) -> None:
        self._due: list[Outbox] = []
        self._idle = Sleeper()
        nursery.start_soon(self._write, gather_seconds)

    def add(self, outbox: "Outbox") -> None:
        if not self._due:
            self._idle.wake()
        self._due.append(outbox)

    async def _write(self, gather_seconds: float) -> None:
        while True:
            if not self._due:
                await self._idle.sleep()
            await while_loop_is_busy(gather_seconds)
            await self._write_due()

    async def _write_due(self) -> None:
        due, self._due = self._due, []
        for count, outbox in enumerate(due, 1):
            outbox.write_nowait()
            if count % _WRITES_PER_TURN == 0:
                await trio.lowlevel.checkpoint()


class Outbox:
    """One connection's unsent bytes. Call `discard` before `nursery` ends."""

    def __init__(
        self,
        stream: trio.abc.Stream,
        peer: str,
        writers: Writers,
        nursery: trio.Nursery,
        on_failure: Callable[[], None],
    ) -> None:
        """`on_failure` is called if the client has gone, or has stopped reading."""
        self._stream, self._peer, self._writers, self._nursery = stream, peer, writers, nursery
        self._on_failure = on_failure
        self._queued = bytearray()
        """Whole frames, of which nothing has been written."""
        self._sending = _NOTHING
        """What the connection's own task has yet to write. It may begin inside a frame."""
        self._frames = 0
        self._writer = writers.at_once
        self._emptied: trio.Event | None = None

    def __len__(self) -> int:
        return len(self._sending) + len(self._queued)

    def put(self, header: bytes, body: bytes) -> None:
        if not (self._queued or self._sending):
            self._writer.add(self)
        self._frames += 1
        self._queued += header
        self._queued += body

    def discard(self) -> None:
        """Drop the frames that have not begun to leave."""
        self._queued.clear()

    async def wait_until_empty(self) -> None:
        if self:
            self._emptied = trio.Event()
            await self._emptied.wait()

    def write_nowait(self) -> None:
        """Write what the socket takes now, and start a task for any rest."""
        if self._sending:
            return
        data = self._take()
        if data and isinstance(self._stream, trio.SocketStream):
            # trio has no send that never waits. The task meets any lasting error again.
            with suppress(OSError):
                data = data[os.write(self._stream.socket.fileno(), data[:_SLICE_BYTES]) :]
        if data:
            self._sending = data
            self._nursery.start_soon(self._write_rest)
        elif self._emptied is not None:
            self._emptied.set()

    def _take(self) -> memoryview:
        is_busy, self._frames = self._frames > 2, 0
        self._writer = self._writers.gathering if is_busy else self._writers.at_once
        data, self._queued = self._queued, bytearray()
        return memoryview(data) if data else _NOTHING

    async def _write_rest(self) -> None:
        try:
            while self._sending:
                with trio.fail_after(STALL_SECONDS):
                    await self._stream.send_all(self._sending[:_SLICE_BYTES])
                self._sending = self._sending[_SLICE_BYTES:] or self._take()
        except (trio.TooSlowError, trio.BrokenResourceError) as error:
            if isinstance(error, trio.TooSlowError):
                logger.warning("Dropping %s, which has stopped reading.", self._peer)
            self._sending = _NOTHING
            self.discard()
            self._on_failure()
        if self._emptied is not None:
            self._emptied.set()
