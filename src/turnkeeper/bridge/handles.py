"""What a program holds in place of an object that lives on the trio loop.

- An object lives on the loop if it has an async method. Any other value is returned as it is.
- A handle runs each method and `with` block of its object on the loop, and wraps the results. Only
  the waits for a run's text and end stay in the caller's thread: see `bridge.runs`.
- An item that an iterator has fetched is kept until it is read, even if its reader was cancelled.
"""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import cache, partial, wraps
from types import MethodType
from typing import Any, Literal, Self

from turnkeeper.bridge.blocks import Block
from turnkeeper.bridge.loop import Loop
from turnkeeper.bridge.runs import AsyncPieces, BlockingPieces, Watch
from turnkeeper.runtime.handles.run import Pieces, Run

_IN_PLACE = frozenset({"session", "route", "deliveries", "stream", "outcome_nowait"})
"""Methods that use nothing the loop changes. They run in the caller's thread, and never wait."""
_Read = Callable[[Run], Any]
_AT_THE_END: dict[Callable[..., Any], _Read] = {
    Run.outcome: lambda run: run._feed.ended.result(),
    Run.reply: Run._reply,
}
"""Methods that only wait for a run's end, and how the caller's own thread then gets the result."""


class Handle(ABC):
    _pieces: type[AsyncPieces | BlockingPieces]

    def __init__(self, loop: Loop, target: Any) -> None:
        self._loop, self._target = loop, target
        self._fetched: deque[Any] = deque()

    def __repr__(self) -> str:
        return repr(self._target)

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._target) if not name.startswith("_")]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self._target).__name__!r} has no attribute {name!r}")
        member = getattr(self._target, name)
        if type(member) is not MethodType:
            return self._held(member)
        return MethodType(_stand_in(type(self), name, member.__func__), self)

    def _held(self, value: Any) -> Any:
        if type(value) is list:
            return [self._held(each) for each in value]
        if type(value) is Pieces:
            return self._pieces(self._loop, value)
        match _nature_of(value.__class__):
            case "block":
                return self._within(Block(self._loop, _as_async(value)))
            case "async block":
                return self._inside(Block(self._loop, value))
            case "on the loop":
                return type(self)(self._loop, value)
        return value

    def _job(self, name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        """A call of the target's method, with the objects that any handles stand for."""
        named = {key: _real(each) for key, each in kwargs.items()} if kwargs else kwargs
        return partial(getattr(self._target, name), *map(_real, args), **named)

    @contextmanager
    def _within(self, block: Block) -> Iterator[Any]:
        with block.blocking() as value:
            yield self._held(value)

    async def _fetch(self) -> None:
        """Buffer the next item, so that it is not lost if its reader is cancelled meanwhile."""
        self._fetched.append(await anext(self._target))

    @staticmethod
    @abstractmethod
    def _passed_over(name: str) -> Callable[..., Any]:
        """The program's form of the async method `name`."""

    @staticmethod
    @abstractmethod
    def _at_the_end(read: _Read) -> Callable[..., Any]:
        """The program's form of a method that waits for its run's end, and returns `read(run)`."""

    def _end(self) -> Watch:
        return Watch(self._loop, feed := self._target._feed, feed.has_ended)

    @abstractmethod
    def _inside(self, block: Block) -> Any:
        """The program's form of an `async with` block."""


class AsyncHandle(Handle):
    """For asyncio. It has its target's type, to type checkers and to `isinstance` alike."""

    _pieces = AsyncPieces

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        member = super().__getattr__(name)
        return partial(_listening, member) if name == "listen" else member

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._fetched:
            await self._loop.run(self._fetch)
        return self._fetched.popleft()

    @staticmethod
    def _passed_over(name: str) -> Callable[..., Any]:
        async def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
            return self._held(await self._loop.run(self._job(name, args, kwargs)))

        return method

    @staticmethod
    def _at_the_end(read: _Read) -> Callable[..., Any]:
        async def method(self: Handle) -> Any:
            if not await self._end().wait():
                await asyncio.sleep(0)  # Listeners hear of the end first.
            return read(self._target)

        return method

    @asynccontextmanager
    async def _inside(self, block: Block) -> AsyncIterator[Any]:
        async with block.awaiting() as value:
            yield self._held(value)


class BlockingHandle(Handle):
    """For threads. `turnkeeper.blocking` has its types."""

    _pieces = BlockingPieces

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while True:
            with suppress(IndexError):  # Other threads may be reading too.
                return self._fetched.popleft()
            try:
                self._loop.run_blocking(self._fetch)
            except StopAsyncIteration:
                raise StopIteration from None

    @staticmethod
    def _passed_over(name: str) -> Callable[..., Any]:
        def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
            return self._held(self._loop.run_blocking(self._job(name, args, kwargs)))

        return method

    @staticmethod
    def _at_the_end(read: _Read) -> Callable[..., Any]:
        def method(self: Handle) -> Any:
            self._end().wait_blocking()
            return read(self._target)

        return method

    def _inside(self, block: Block) -> Any:
        return self._within(block)


@contextmanager
def _listening(
    listen: Callable[..., Any], listener: Callable[[Any], None], *kinds: type
) -> Iterator[None]:
    """Call `listener` on the loop of the task that listens, and not after the block."""
    loop, inside = asyncio.get_running_loop(), True

    def tell(event: object) -> None:
        if inside:
            listener(event)

    with listen(lambda event: loop.call_soon_threadsafe(tell, event), *kinds):
        try:
            yield
        finally:
            inside = False


@asynccontextmanager
async def _as_async(manager: AbstractContextManager[Any]) -> AsyncIterator[Any]:
    with manager as value:
        yield value


def _real(value: Any) -> Any:
    return value._target if isinstance(value, Handle) else value


@cache
def _stand_in(kind: type[Handle], name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The method that a handle has for `function`, with its signature and its docstring."""

    def plain(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        job = self._job(name, args, kwargs)
        return self._held(job() if name in _IN_PLACE else self._loop.call(job))

    if read := _AT_THE_END.get(function):
        return wraps(function)(kind._at_the_end(read))
    is_async = inspect.iscoroutinefunction(function)
    return wraps(function)(kind._passed_over(name) if is_async else plain)


@cache
def _nature_of(kind: type) -> Literal["block", "async block", "on the loop", "value"]:
    if issubclass(kind, AbstractContextManager):
        return "block"
    if issubclass(kind, AbstractAsyncContextManager):
        return "async block"
    return "on the loop" if inspect.getmembers(kind, inspect.iscoroutinefunction) else "value"
