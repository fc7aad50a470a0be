"""A trio loop in a thread of its own, and calls into it from any other thread or loop.

- Calls take their first step in the order that they were made, so messages keep their order.
- Every call's future ends: with the result, with the error, or with `UnavailableError` once the
  loop has stopped. A caller that is cancelled waits until its call has been cancelled too.
- A call that could never be answered raises at once: one from the loop's own thread, or one from a
  forked child, which does not have that thread.
"""

import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from threading import current_thread
from typing import Any

import anyio
import trio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from turnkeeper import tracing
from turnkeeper.bridge.wakes import finished, share_wakes
from turnkeeper.disk import forked_error
from turnkeeper.errors import UnavailableError

Job = Callable[[], Awaitable[Any]]


class PendingCall:
    """A job on the loop. Its future always ends: with `None`, if its caller cancelled it."""

    def __init__(self, job: Job) -> None:
        self.job, self.scope = job, trio.CancelScope()
        self.future = Future[Any]()
        self.traceparent = tracing.traceparent()


class Loop:
    """Made by `open_loop`. Any thread may use it."""

    def __init__(self, name: str) -> None:
        self.name, self._pid = name, os.getpid()
        self._waiting: deque[PendingCall] = deque()
        self._failure: BaseException | None = None
        self.has_stopped = False
        self.watchers: set[Callable[[], None]] = set()
        """Each is called when the loop stops."""

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has the loop's objects but not its thread."""
        return os.getpid() != self._pid

    async def serve(self, *, task_status: trio.TaskStatus[None]) -> None:
        self._token, self._thread = trio.lowlevel.current_trio_token(), current_thread()
        share_wakes()
        try:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                await trio.sleep_forever()
        finally:
            self.has_stopped = True
            for watcher in self.watchers.copy():
                watcher()

    def check_caller(self) -> None:
        """Raise if the loop could never answer whoever calls this."""
        if self.is_inherited:
            raise forked_error()
        if current_thread() is self._thread:
            raise RuntimeError("A callback cannot wait for the runtime that is calling it.")

    def start(self, job: Job) -> PendingCall:
        """Jobs take their first step in the order that they are started, as calls do on trio."""
        self.check_caller()
        self._waiting.append(call := PendingCall(job))
        try:
            self._token.run_sync_soon(self._spawn)
        except trio.RunFinishedError:
            self._refuse(self._waiting.popleft())
        return call

    def cancel(self, call: PendingCall) -> None:
        self.soon(call.scope.cancel)

    def stop(self, failure: BaseException | None = None) -> None:
        """End every call, now and from now on, with an `UnavailableError`."""
        self._failure = self._failure or failure
        self.soon(self._nursery.cancel_scope.cancel)

    def stopped_error(self) -> UnavailableError:
        why = f"was stopped by an error. {self._failure}" if self._failure else "has ended."
        return UnavailableError(f"The block of {self.name}() {why}")

    def soon(self, function: Callable[[], object]) -> None:
        if not self.is_inherited:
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
        """Call a plain function on the loop. The wait is short, since the loop never blocks."""

        async def job() -> Any:
            return function()

        is_on_the_loop = current_thread() is self._thread and not self.is_inherited
        return function() if is_on_the_loop else self.run_blocking(job)

    def _spawn(self) -> None:
        if self._nursery.cancel_scope.cancel_called:
            self._refuse(self._waiting.popleft())
        else:
            self._nursery.start_soon(self._take_next)

    async def _take_next(self) -> None:
        """Trio starts new tasks in any order, so a task learns its job only once it runs."""
        call, result = self._waiting.popleft(), None
        tracing.call_from(call.traceparent)
        try:
            with call.scope:
                result = await call.job()
            call.future.set_result(result)
        except Exception as error:
            call.future.set_exception(error)
        finally:
            if not call.future.done():
                self._refuse(call)

    def _refuse(self, call: PendingCall) -> None:
        call.future.set_exception(self.stopped_error())


@contextmanager
def open_loop(name: str) -> Iterator[Loop]:
    """`name` is that of the function whose block the loop is for."""
    loop = Loop(name)
    with open_portal("trio", "turnkeeper") as portal:
        portal.start_task(loop.serve)
        try:
            yield loop
        finally:
            loop.stop()


@contextmanager
def open_portal(backend: str, thread_name: str) -> Iterator[BlockingPortal]:
    """An event loop in a thread of its own. A forked child can leave the block without waiting."""
    pid = os.getpid()
    with ExitStack() as stack:
        try:
            yield stack.enter_context(start_blocking_portal(backend, name=thread_name))
        finally:
            if os.getpid() != pid:
                # Closing the portal waits for a thread that the child does not have, and so does
                # collecting it, even at exit. So the child keeps a reference that is never dropped.
                import ctypes

                ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack.pop_all()))
