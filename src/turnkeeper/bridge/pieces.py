"""A run's stream of text, for asyncio and for threads.

Invariants:

- One call on the loop reads the whole stream, so a piece costs no call of its own. It starts with
  the first read, and ends with the run or the loop.
- A piece is kept until it is read, even if its reader was cancelled. A reader that has fallen
  behind gets all that it missed as one piece.
- The stream's end, or its error, is given after the last piece, and again to every later read.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from turnkeeper.bridge.loop import Loop, PendingCall
from turnkeeper.bridge.wakes import call_on

_END = ""
"""No piece is empty."""


class _ReadAhead:
    def __init__(self, loop: Loop, source: AsyncIterator[str]) -> None:
        self._loop, self._source = loop, source
        self._unread = SimpleQueue[str]()
        self._call: PendingCall | None = None

    def _start(self) -> None:
        self._loop.check_caller()
        if self._call is None:
            self._call = self._loop.start(self._read_all)
            self._call.future.add_done_callback(lambda _: self._put(_END))

    async def _read_all(self) -> None:
        async for piece in self._source:
            self._put(piece)

    def _put(self, piece: str) -> None:
        self._unread.put(piece)

    def _joined(self, first: str) -> str:
        """`first` and all that is unread. At the end, returns `_END` or raises the run's error."""
        pieces = [first]
        with suppress(Empty):  # Other threads may be reading too.
            while pieces[-1] != _END and not self._unread.empty():
                pieces.append(self._unread.get_nowait())
        if pieces[-1] == _END:
            self._unread.put(_END)
        if first == _END and self._call:
            self._call.future.result()
        return "".join(pieces)


class BlockingPieces(_ReadAhead, Iterator[str]):
    """For threads."""

    def __next__(self) -> str:
        self._start()
        if piece := self._joined(self._unread.get()):
            return piece
        raise StopIteration


class AsyncPieces(_ReadAhead, AsyncIterator[str]):
    """For asyncio."""

    def __init__(self, loop: Loop, source: AsyncIterator[str]) -> None:
        super().__init__(loop, source)
        self._news = asyncio.Event()

    async def __anext__(self) -> str:
        if self._call is None:
            self._program = asyncio.get_running_loop()
        self._start()
        while self._unread.empty():
            self._news.clear()
            await self._news.wait()
        if piece := self._joined(self._unread.get_nowait()):
            return piece
        raise StopAsyncIteration

    def _put(self, piece: str) -> None:
        super()._put(piece)
        call_on(self._program, self._news.set)
