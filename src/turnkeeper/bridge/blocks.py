"""A `with` block of the program's, which a task on the trio loop holds open for it.

- The real context manager is entered and left by that one task, as trio requires.
- A block that ends normally is left normally. One that raises is cancelled, as on trio.
- The program leaves its block only after that task has ended, and gets the task's error.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import trio

from turnkeeper.bridge.loop import Loop
from turnkeeper.bridge.wakes import finished

logger = logging.getLogger(__name__)


class Block:
    """The loop stops with its `outermost` block."""

    def __init__(
        self, loop: Loop, manager: AbstractAsyncContextManager[Any], *, outermost: bool = False
    ) -> None:
        self._loop, self._manager, self._outermost = loop, manager, outermost
        self._opened, self._leaving = Future[Any](), trio.Event()

    @contextmanager
    def blocking(self) -> Iterator[Any]:
        """A thread cannot be cancelled, so a failure is raised by each call and at the end."""
        call = self._loop.start(self._hold)
        try:
            wait([self._opened, call.future], return_when=FIRST_COMPLETED)
            if self._opened.done():
                yield self._opened.result()
                if not self._loop.is_inherited:
                    self._loop.soon(self._leaving.set)
                    wait([call.future])
        finally:
            if not self._loop.is_inherited:  # A forked child leaves the block to its parent.
                self._loop.cancel(call)
                call.future.result()

    @asynccontextmanager
    async def awaiting(self) -> AsyncIterator[Any]:
        """A failure cancels the task that entered, and is raised at the end of the block."""
        call, settled = self._loop.start(self._hold), Future[None]()
        for future in (self._opened, call.future):
            future.add_done_callback(lambda _: settled.cancel())
        try:
            await finished(settled)
            if self._opened.done():
                with _cancelled_by(call.future):
                    yield self._opened.result()
                if not self._loop.is_inherited:
                    self._loop.soon(self._leaving.set)
                    await finished(call.future)
        finally:
            if not self._loop.is_inherited:
                self._loop.cancel(call)
                with anyio.CancelScope(shield=True):
                    await finished(call.future)
                call.future.result()

    async def _hold(self) -> None:
        failure = None
        try:
            async with self._manager as value:
                self._opened.set_result(value)
                await self._leaving.wait()
        except Exception as error:
            failure = error
            if self._opened.done() and not self._leaving.is_set():  # It may be long until the end.
                logger.error("The block of %s() has failed. %s", self._loop.name, error)
            raise
        finally:
            if self._outermost:
                self._loop.stop(failure)


@contextmanager
def _cancelled_by(future: Future[Any]) -> Iterator[None]:
    """As in `asyncio.TaskGroup`; but frameworks may enter in one task, and leave in another."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    inside, cancelled = True, False

    def cancel() -> None:
        nonlocal cancelled
        cancelled = inside and task.cancel()

    def on_done(future: Future[Any]) -> None:
        with suppress(RuntimeError):  # The program's loop has closed.
            loop.call_soon_threadsafe(cancel)

    future.add_done_callback(on_done)
    try:
        yield
    finally:
        inside = False
        if cancelled:
            task.uncancel()
