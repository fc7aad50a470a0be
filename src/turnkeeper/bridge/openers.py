"""Blocks that trio, asyncio and threads all enter. Trio never loads the rest of the bridge."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import wraps
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import trio

from turnkeeper.runtime import opening
from turnkeeper.storage.files import writer

if TYPE_CHECKING:
    from turnkeeper import blocking

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")


class Opening(Generic[A, B]):
    """`async with` gives an `A`, on trio or asyncio. A plain `with` gives a `B`, which blocks."""

    _async: AbstractAsyncContextManager[A]
    _sync: AbstractContextManager[B]

    def __init__(self, opener: Callable[..., Any], /, *args: Any, **options: Any) -> None:
        self._opener, self._args, self._options = opener, args, options

    async def __aenter__(self) -> A:
        if trio.lowlevel.in_trio_task():
            self._async = self._opener(*self._args, **self._options)
        else:
            from turnkeeper.bridge.enter import from_asyncio

            self._async = from_asyncio(self._opener, self._args, self._options)
        entered: A = await self._async.__aenter__()
        return entered

    async def __aexit__(self, *raised: Any) -> None:
        await self._async.__aexit__(*raised)

    def __enter__(self) -> B:
        from turnkeeper.bridge.enter import from_thread

        self._sync = from_thread(self._opener, self._args, self._options)
        entered: B = self._sync.__enter__()
        return entered

    def __exit__(self, *raised: Any) -> None:
        self._sync.__exit__(*raised)


class ForAnyProgram(Generic[B]):
    """Makes a trio function that opens a block into one that returns an `Opening`."""

    def __call__(
        self, opener: Callable[P, AbstractAsyncContextManager[A]]
    ) -> Callable[P, Opening[A, B]]:
        @wraps(opener)
        def open_anywhere(*args: P.args, **options: P.kwargs) -> Opening[A, B]:
            return Opening(opener, *args, **options)

        return open_anywhere


_runtimes: "ForAnyProgram[blocking.Runtime]" = ForAnyProgram()
_locks: "ForAnyProgram[blocking.TranscriptWriter]" = ForAnyProgram()

open_runtime = _runtimes(opening.open_runtime)
lock_transcript = _locks(writer.lock_transcript)
