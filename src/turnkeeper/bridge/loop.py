"""A trio loop in a thread of its own, and calls into it from anywhere else."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from threading import get_ident
from typing import Any

import anyio
import trio
from anyio.from_thread import start_blocking_portal
from anyio.lowlevel import current_token

from turnkeeper.errors import UnavailableError

Job = Callable[[], Awaitable[Any]]


class Call:
    """A job on the loop. Its future always ends: with `None`, if its caller cancelled it."""

    def __init__(self, job: Job) -> None:
        self.job, self.scope = job, trio.CancelScope()
        self.future = Future[Any]()


class Loop:
    """Made by `open_loop`. Any thread may use it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._waiting: deque[Call] = deque()
        self._failure: BaseException | None = None

    async def serve(self, *, task_status: trio.TaskStatus[None]) -> None:
        self._token, self._thread = trio.lowlevel.current_trio_token(), get_ident()
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def start(self, job: Job) -> Call:
        """Jobs take their first step in the order that they are started, as calls do on trio."""
        if get_ident() == self._thread:
            raise RuntimeError("A callback cannot wait for the runtime that is calling it.")
        self._waiting.append(call := Call(job))
        try:
            self._token.run_sync_soon(self._spawn)
        except trio.RunFinishedError:
            self._refuse(self._waiting.popleft())
        return call

    def cancel(self, call: Call) -> None:
        self.soon(call.scope.cancel)

    def stop(self, failure: BaseException | None = None) -> None:
        """End every call, now and from now on, with an `UnavailableError`."""
        self._failure = self._failure or failure
        self.soon(self._nursery.cancel_scope.cancel)

    def soon(self, function: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function)

    async def run(self, job: Job) -> Any:
        call = self.start(job)
        try:
            await finished(call.future)
        except BaseException:
            self.cancel(call)
            with anyio.CancelScope(shield=True):
                await finished(call.future)
            raise
        return call.future.result()

    def run_blocking(self, job: Job) -> Any:
        call = self.start(job)
        try:
            return call.future.result()
        finally:
            if not call.future.done():  # Ctrl-C
                self.cancel(call)
                call.future.exception()

    def call(self, function: Callable[[], Any]) -> Any:
        """Call a plain function there. The loop waits for no other, so this is never long."""

        async def job() -> Any:
            return function()

        return function() if get_ident() == self._thread else self.run_blocking(job)

    def _spawn(self) -> None:
        if self._nursery.cancel_scope.cancel_called:
            self._refuse(self._waiting.popleft())
        else:
            self._nursery.start_soon(self._take_next)

    async def _take_next(self) -> None:
        """Trio starts new tasks in any order, so a task learns its job only once it runs."""
        call, result = self._waiting.popleft(), None
        try:
            with call.scope:
                result = await call.job()
            call.future.set_result(result)
        except Exception as error:
            call.future.set_exception(error)
        finally:
            if not call.future.done():
                self._refuse(call)

    def _refuse(self, call: Call) -> None:
        why = f"was stopped by an error. {self._failure}" if self._failure else "has ended."
        call.future.set_exception(UnavailableError(f"The block of {self.name}() {why}"))


@contextmanager
def open_loop(name: str) -> Iterator[Loop]:
    """`name` is that of the function whose block the loop is for."""
    loop = Loop(name)
    with start_blocking_portal("trio", name="turnkeeper") as portal:
        portal.start_task(loop.serve)
        try:
            yield loop
        finally:
            loop.stop()


async def finished(future: Future[Any]) -> None:
    """Wait for a future on whichever loop this is. Cancelling the wait leaves the future alone."""
    done, token = anyio.Event(), current_token()

    def wake(future: Future[Any]) -> None:
        with suppress(anyio.RunFinishedError):
            token.try_run_sync_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()
