"""Waiting for a run's text or its end, from asyncio or a thread, with no task on the trio loop.

Invariants:

- A waiter reads the run's feed from its own thread. The loop only wakes it, so nothing is left
  behind by a reader that is cancelled or walks away, and any thread or asyncio loop may go on.
- A waiter looks once more after it has asked to be woken, so it misses no change.
- Listeners hear of a run's end before its waiters do. The feed ends only after they are told,
  and on asyncio a waiter lets their queued calls go first.
- Every wait ends: with what it waited for, or with `UnavailableError` once the loop has stopped.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from queue import SimpleQueue
from threading import Lock

from turnkeeper.bridge.loop import Loop
from turnkeeper.bridge.wakes import call_after_this_pass, call_on, set_done
from turnkeeper.runtime.handles.run import Pieces
from turnkeeper.runtime.services.run_feed import RunFeed


class Watch:
    """Waits until `is_ready`, which depends on nothing but `feed`."""

    def __init__(self, loop: Loop, feed: RunFeed, is_ready: Callable[[], bool]) -> None:
        self._loop, self._feed, self._is_ready = loop, feed, is_ready

    async def wait(self) -> bool:
        """On asyncio. Returns whether it had to wait."""
        woken = None
        while self._must_wait():
            program = asyncio.get_running_loop()
            woken = program.create_future()
            look = self._add(partial(call_on, program, partial(set_done, woken)))
            try:
                look()
                await woken
            finally:
                self._remove(look)
        return woken is not None

    def wait_blocking(self) -> None:
        while self._must_wait():
            woken = SimpleQueue[None]()
            look = self._add(partial(call_after_this_pass, partial(woken.put, None)))
            try:
                if self._must_wait():  # Not `look`: this may be the thread of another runtime.
                    woken.get()
            finally:
                self._remove(look)

    def _must_wait(self) -> bool:
        self._loop.check_caller()
        has_stopped = self._loop.has_stopped
        if self._is_ready():
            return False
        if has_stopped:
            raise self._loop.stopped_error()
        return True

    def _add(self, wake: Callable[[], None]) -> Callable[[], None]:
        def look() -> None:
            if self._loop.has_stopped or self._is_ready():
                wake()

        self._feed.watchers.add(look)
        self._loop.watchers.add(look)
        return look

    def _remove(self, look: Callable[[], None]) -> None:
        self._feed.watchers.discard(look)
        self._loop.watchers.discard(look)


class _Reader:
    def __init__(self, loop: Loop, pieces: Pieces) -> None:
        self._pieces, self._one_at_a_time = pieces, Lock()
        self._news = Watch(loop, pieces.feed, pieces.has_news)

    def _take(self) -> str | None:
        with self._one_at_a_time:
            return self._pieces.take()


class BlockingPieces(_Reader, Iterator[str]):
    """A run's stream, for threads."""

    def __next__(self) -> str:
        while True:
            self._news.wait_blocking()
            if piece := self._take():
                return piece
            if piece is None:
                raise StopIteration


class AsyncPieces(_Reader, AsyncIterator[str]):
    """A run's stream, for asyncio."""

    async def __anext__(self) -> str:
        while True:
            await self._news.wait()
            try:
                if piece := self._take():
                    return piece
                if piece is None:
                    raise StopAsyncIteration
            except Exception:
                await asyncio.sleep(0)  # Listeners hear of the end first.
                raise
