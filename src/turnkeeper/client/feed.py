"""Events that wait for one reader."""

from collections import deque
from collections.abc import AsyncIterator, Collection

import trio

from turnkeeper.client.errors import FellBehindError
from turnkeeper.client.payloads import Event, read
from turnkeeper.errors import TurnkeeperError
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import EventFrame

MAX_EVENTS = 10_000


class Feed(AsyncIterator[Event]):
    """A reader that falls behind slows nobody: it gets what was kept, and then an error."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._frames: deque[EventFrame] = deque()
        self._bytes = 0
        self._error: TurnkeeperError | None = None
        self._reader = trio.lowlevel.ParkingLot()

    def put(self, frame: EventFrame) -> None:
        if self._error or (self._names and frame.event not in self._names):
            return
        if len(self._frames) >= MAX_EVENTS or self._bytes > frames.MAX_BUFFERED_BYTES:
            self.fail(FellBehindError(f"{len(self._frames):,} events went unread; more are lost."))
            return
        self._frames.append(frame)
        self._bytes += len(frame.payload)
        self._reader.unpark_all()

    def fail(self, error: TurnkeeperError) -> None:
        self._error = self._error or error
        self._reader.unpark_all()

    def take_all(self) -> list[EventFrame]:
        taken, self._frames, self._bytes = self._frames, deque(), 0
        return list(taken)

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        while not self._frames:
            if self._error:
                raise self._error
            await self._reader.park()
        frame = self._frames.popleft()
        self._bytes -= len(frame.payload)
        return Event(frame.event, read(frame.payload, object))
