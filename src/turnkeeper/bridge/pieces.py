"""A run's stream of text, for asyncio and for threads.

Invariants:

- One call on the loop reads the whole stream, so a piece costs no call of its own. It starts with
  the first read. It ends with the run or the loop, or when the program drops the iterator.
- That call holds the buffer and never the iterator, which could otherwise not be dropped.
- A piece is kept until it is read, even if its reader was cancelled. A reader that has fallen
  behind gets all that it missed as one piece.
- Any thread or asyncio loop may take the next piece.
- The stream's end, or its error, is given after the last piece, and again to every later read.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from turnkeeper.bridge.loop import Loop, PendingCall
from turnkeeper.bridge.wakes import call_on

_END = ""
"""No piece is empty."""


class _Buffer:
    """The pieces that nobody has read yet. Any thread may use it."""

    def __init__(self) -> None:
        self.unread = SimpleQueue[str]()
        self._waiting: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    async def fill_from(self, source: AsyncIterator[str]) -> None:
        async for piece in source:
            self.put(piece)

    def put(self, piece: str) -> None:
        self.unread.put(piece)
        for news, program in self._waiting.copy().items():
            call_on(program, news.set)

    async def get(self) -> str:
        """Wait on asyncio for the oldest piece."""
        news = asyncio.Event()
        self._waiting[news] = asyncio.get_running_loop()
        try:
            while True:
                with suppress(Empty):
                    return self.unread.get_nowait()
                await news.wait()
                news.clear()
        finally:
            del self._waiting[news]


class _ReadAhead:
    def __init__(self, loop: Loop, source: AsyncIterator[str]) -> None:
        self._loop, self._source, self._buffer = loop, source, _Buffer()
        self._call: PendingCall | None = None

    def __del__(self) -> None:
        if self._call and not self._call.future.done():
            self._loop.cancel(self._call)

    def _start(self) -> None:
        self._loop.check_caller()
        if self._call is None:
            buffer = self._buffer
            self._call = self._loop.start(partial(buffer.fill_from, self._source))
            self._call.future.add_done_callback(lambda _: buffer.put(_END))

    def _joined(self, first: str) -> str:
        """`first` and all that is unread. At the end, returns `_END` or raises the run's error."""
        pieces, unread = [first], self._buffer.unread
        with suppress(Empty):  # Other threads may be reading too.
            while pieces[-1] != _END and not unread.empty():
                pieces.append(unread.get_nowait())
        if pieces[-1] == _END:
            self._buffer.put(_END)
        if first == _END and self._call:
            self._call.future.result()
        return "".join(pieces)


class BlockingPieces(_ReadAhead, Iterator[str]):
    """For threads."""

    def __next__(self) -> str:
        self._start()
        if piece := self._joined(self._buffer.unread.get()):
            return piece
        raise StopIteration


class AsyncPieces(_ReadAhead, AsyncIterator[str]):
    """For asyncio."""

    async def __anext__(self) -> str:
        self._start()
        if piece := self._joined(await self._buffer.get()):
            return piece
        raise StopAsyncIteration
