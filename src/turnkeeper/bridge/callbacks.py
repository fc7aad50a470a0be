"""The program's own async functions, run on its own loop: it holds their connection pools."""

import asyncio
import inspect
import logging
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any

import trio
from msgspec.structs import replace

from turnkeeper.bridge.loop import open_portal
from turnkeeper.bridge.wakes import call_on
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.plugins.registry import Plugins
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.toolbox import Tools, as_tools, chooser_of
from turnkeeper.tools.user_code import call_function, exits_contained, is_async
from turnkeeper.tracing import with_current_span

logger = logging.getLogger(__name__)

CLEAN_UP_SECONDS = 5


class ProgramLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._context = copy_context()
        """Functions see the context variables of whoever opened the runtime, and no sender's."""
        self._tasks: set[asyncio.Task[Any]] = set()

    def adopt_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options of `open_runtime`, with each function of the program's sent back to it."""
        models = options.get("models", ())
        return {
            **options,
            "tools": self._adopt_tools(options.get("tools", ())),
            "instructions": self._adopt(options.get("instructions")),
            "plugins": [self._adopt_plugins, *options.get("plugins", ())],
            "models": {ref: self._adopt_model(model) for ref, model in models.items()}
            if isinstance(models, Mapping)
            else [self._adopt_model(model) for model in models],
        }

    async def wait_for_clean_up(self) -> None:
        """An abort does not wait for the `finally` blocks of what it cancels. Closing does."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLEAN_UP_SECONDS)

    def _adopt(self, function: Any) -> Any:
        if not callable(function):
            return function
        runs_on_the_loop = is_async(function)

        @wraps(function)
        async def adopted(*args: Any, **kwargs: Any) -> Any:
            call = partial(function, *args, **kwargs)
            if runs_on_the_loop:
                return await self.run(call)
            # In a list, so that an awaitable, as from a lambda, is not awaited on trio.
            [result] = await call_function(lambda: [with_current_span(self._context).run(call)])
            return await self.run(lambda: result) if inspect.isawaitable(result) else result

        return adopted

    def _adopt_tools(self, given: Tools) -> Tools:
        if (choose := chooser_of(given)) is None:
            return [tool.adapted(self._adopt) for tool in as_tools(given)]

        async def chosen(context: ToolContext) -> Tools:
            return self._adopt_tools(as_tools(await self._adopt(choose)(context)))

        return chosen

    def _adopt_plugins(self, plugins: Plugins) -> None:
        """The first plugin. It takes in what all the others register, installed ones too."""
        plugins.adapt = self._adopt
        on_trio = partial(trio.from_thread.run, trio_token=trio.lowlevel.current_trio_token())
        plugins.on_runtime_loop = partial(asyncio.to_thread, on_trio)

    def _adopt_model(self, model: Model) -> Model:
        if model.complete.__module__.startswith("turnkeeper."):  # Ours are written for trio.
            return model
        return _ProgramModel(model, self._adopt(model.complete))

    async def run(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """From trio, await `function()` on the program's loop. Cancelling this cancels that."""
        if self._loop.is_closed():
            raise RuntimeError("The program's event loop is closed.")
        token, done = trio.lowlevel.current_trio_token(), trio.Event()
        context = with_current_span(self._context)
        task: asyncio.Task[Any]

        def start() -> None:
            nonlocal task
            self._tasks.add(task := context.run(self._loop.create_task, _contained(function)))
            task.add_done_callback(end)

        def end(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                task.exception()  # Or asyncio would log one that came after an abort.
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        call_on(self._loop, start)
        try:
            await done.wait()
        except BaseException:
            call_on(self._loop, lambda: task.cancel())
            raise
        if task.cancelled():
            raise RuntimeError("The program cancelled this call. It may have taken effect.")
        return task.result()


async def _contained(function: Callable[[], Awaitable[Any]]) -> Any:
    with exits_contained():  # A `SystemExit` in a task would end the program's loop.
        return await function()


@contextmanager
def open_program_loop() -> Iterator[ProgramLoop]:
    """For a program that has no loop: an asyncio one, in a thread of its own."""
    with open_portal("asyncio", "turnkeeper-functions") as portal:
        program, pid = ProgramLoop(portal.call(asyncio.get_running_loop)), os.getpid()
        try:
            yield program
        finally:
            if os.getpid() == pid:  # A forked child does not have the loop's thread.
                portal.call(program.wait_for_clean_up)


class _ProgramModel:
    def __init__(self, model: Model, complete: Callable[..., Any]) -> None:
        self._model, self._complete = model, complete

    @property
    def info(self) -> ModelInfo:
        return self._model.info

    @info.setter
    def info(self, info: ModelInfo) -> None:
        self._model.info = info

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        token, wanted = trio.lowlevel.current_trio_token(), True

        def show(piece: str) -> None:
            try:
                if wanted:
                    on_text(piece)
            except Exception:  # Raised from here, it would end the loop and every session on it.
                logger.exception("The model %s streamed what is not text", self.info.ref)

        def pass_over(piece: str) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(show, piece)

        try:
            request = replace(request, messages=tuple(request.messages))
            completion: Completion = await self._complete(request, pass_over)
        finally:
            wanted = False
        return completion
