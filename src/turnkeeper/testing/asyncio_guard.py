"""Failing a simulation in which the program's code needed asyncio.

A simulation runs on trio alone, as an asyncio loop would have real time and an order of its own.
A tool that awaits asyncio there fails, and the runtime tells the model so and carries on. Without
this guard, a test could pass although its tool never ran.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from turnkeeper.tools.user_code import call_function, root_of

_SIGNS = ("no running event loop", "no current event loop", "unrecognized yield message")


@contextmanager
def refusing_asyncio() -> Iterator[None]:
    """Raise `AssertionError` after the block if asyncio was used in it, even inside a `try`."""
    uses: list[BaseException] = []
    get_running_loop = asyncio.get_running_loop

    def asked_by_asyncio() -> asyncio.AbstractEventLoop:
        """Only asyncio itself calls this name. Libraries use the public one just to look, too."""
        try:
            return get_running_loop()
        except RuntimeError as error:
            uses.append(error)
            raise

    async def watched(function: Callable[..., Any], /, *args: Any) -> Any:
        try:
            return await call_function(function, *args)
        except Exception as error:
            if any(sign in str(root_of(error)) for sign in _SIGNS):
                uses.append(error)
            raise

    try:
        with (
            patch("asyncio.events.get_running_loop", asked_by_asyncio),
            patch("turnkeeper.tools.tool.call_function", watched),
        ):
            yield
    finally:
        if uses:  # It is the likely cause of any other failure, too.
            raise AssertionError(
                "A tool or hook used asyncio, which does not run in a simulation. Write it on "
                "trio or anyio, or test it with turnkeeper.open_runtime and a ScriptedModel."
            ) from uses[0]
