"""Entering one of the library's blocks from asyncio, or from a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

import anyio

from turnkeeper.bridge.blocks import Block
from turnkeeper.bridge.callbacks import ProgramLoop, open_program_loop
from turnkeeper.bridge.handles import AsyncHandle, BlockingHandle, Handle
from turnkeeper.bridge.loop import Loop, open_loop
from turnkeeper.runtime.opening import open_runtime
from turnkeeper.runtime.runtime import Runtime

Opener = Callable[..., Any]


@asynccontextmanager
async def from_asyncio(
    opener: Opener, args: tuple[Any, ...], options: Mapping[str, Any]
) -> AsyncIterator[Any]:
    program = ProgramLoop(asyncio.get_running_loop())
    if opener is open_runtime:
        options = program.adopt_options(options)
    try:
        with _block(opener, args, options) as (loop, block):
            async with block.awaiting() as value:
                yield AsyncHandle(loop, value)
    finally:
        with anyio.CancelScope(shield=True):
            await program.wait_for_clean_up()


@contextmanager
def from_thread(opener: Opener, args: tuple[Any, ...], options: Mapping[str, Any]) -> Iterator[Any]:
    with ExitStack() as stack:
        if opener is open_runtime:
            options = stack.enter_context(open_program_loop()).adopt_options(options)
        with _block(opener, args, options) as (loop, block), block.blocking() as value:
            yield BlockingHandle(loop, value)


@contextmanager
def _block(
    opener: Opener, args: tuple[Any, ...], options: Mapping[str, Any]
) -> Iterator[tuple[Loop, Block]]:
    """What is opened on a runtime, as a gateway is, shares that runtime's loop."""
    first = args[0] if args else None
    if isinstance(first, Handle):
        yield first._loop, Block(first._loop, opener(first._target, *args[1:], **options))
    elif isinstance(first, Runtime):
        raise TypeError(
            f"That runtime was opened on trio: use `async with {opener.__name__}` there."
        )
    else:
        with open_loop(opener.__name__) as loop:
            yield loop, Block(loop, opener(*args, **options), outermost=True)
