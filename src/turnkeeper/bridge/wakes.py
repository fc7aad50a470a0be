"""Waking the program's asyncio loop, or its threads, from the trio loop.

- A wake-up is a system call, and hands the interpreter to the other thread. So all that one pass of
  the trio loop asks for shares one, which is made when that loop next looks for I/O.
- Functions are called in the order that they were asked for, unless the program's loop has closed.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import trio

_Functions = list[Callable[[], object]]


class _Wakes(trio.abc.Instrument):
    def __init__(self) -> None:
        self.due: dict[asyncio.AbstractEventLoop, _Functions] = {}
        self.due_here: _Functions = []

    def before_io_wait(self, timeout: float) -> None:
        while self.due:
            _wake(*self.due.popitem())
        if self.due_here:
            _call_all(self.due_here)
            self.due_here.clear()

    def after_run(self) -> None:
        self.before_io_wait(0)
        _this_thread.wakes = None


class _Thread(threading.local):
    wakes: _Wakes | None = None


_this_thread = _Thread()


def share_wakes() -> None:
    """Have the calls of `call_on` from this trio loop share their wake-ups, until the loop ends."""
    _this_thread.wakes = wakes = _Wakes()
    trio.lowlevel.add_instrument(wakes)


def call_on(program: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """Call `function`, which must not raise, on `program` soon. Any thread may ask."""
    if wakes := _this_thread.wakes:
        wakes.due.setdefault(program, []).append(function)
    else:
        _wake(program, [function])


def call_after_this_pass(function: Callable[[], object]) -> None:
    """Call `function`, which wakes a thread, once the trio loop's tasks have had their step."""
    if wakes := _this_thread.wakes:
        wakes.due_here.append(function)
    else:
        function()


async def finished(future: Future[Any]) -> None:
    """Wait on asyncio for a future. Cancelling the wait leaves the future alone."""
    program = asyncio.get_running_loop()
    done = program.create_future()
    future.add_done_callback(lambda _: call_on(program, partial(set_done, done)))
    await done


def set_done(done: asyncio.Future[None]) -> None:
    """End the wait for `done`, unless it has ended already."""
    if not done.done():
        done.set_result(None)


def _wake(program: asyncio.AbstractEventLoop, functions: _Functions) -> None:
    with suppress(RuntimeError):  # The program has closed its loop.
        program.call_soon_threadsafe(_call_all, functions)


def _call_all(functions: _Functions) -> None:
    for function in functions:
        function()
