"""Calling the program's own functions: its tools, hooks and instructions."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio


class ExitedError(Exception):
    """Stands in for its cause, such as a `SystemExit`, which would have stopped every session."""


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, async or not, so that it neither blocks the loop nor an abort."""
    call = partial(function, *args, **kwargs)
    with exits_contained():
        if is_async(function):
            await trio.lowlevel.checkpoint_if_cancelled()  # It may act before it first waits.
            return await call()
        # A limiter of its own: slow functions must not use up the threads that the disk needs.
        (result,) = await trio.to_thread.run_sync(  # In a tuple, as trio refuses a bare coroutine.
            lambda: (call(),), abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
        )
        return await result if inspect.isawaitable(result) else result


def is_async(function: Callable[..., Any]) -> bool:
    """Whether `function` is an `async def`, or an object whose `__call__` is."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


@contextmanager
def exits_contained() -> Iterator[None]:
    """Raise `ExitedError` for a `SystemExit`, as from argparse, and for asyncio's cancellation."""
    try:
        yield
    except BaseException as error:
        exits: list[type[BaseException]] = [SystemExit]
        if (asyncio := sys.modules.get("asyncio")) and trio.lowlevel.in_trio_task():
            exits.append(asyncio.CancelledError)  # From a loop that the function ran itself.
        if BaseExceptionGroup("", [error]).subgroup(tuple(exits)):
            raise ExitedError(repr(error)) from error
        raise


def root_of(error: BaseException) -> BaseException:
    """What the function raised, without an `ExitedError` or a nursery's group of one around it."""
    if isinstance(error, ExitedError) and error.__cause__:
        return root_of(error.__cause__)
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return root_of(error.exceptions[0])
    return error
