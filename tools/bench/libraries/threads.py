"""Turnkeeper's blocking API, with a thread for each turn that is under way."""

import math
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import anyio

import turnkeeper
from tools.bench.libraries import Ask, Setting


@asynccontextmanager
async def open_library(setting: Setting) -> AsyncIterator[Ask]:
    in_thread = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(math.inf))
    opening = turnkeeper.open_runtime(
        setting.state, tools=setting.tools, instructions=setting.instructions
    )
    stack = ExitStack()
    runtime = await in_thread(stack.enter_context, opening)

    def ask(session: str, text: str) -> list[str]:
        return list(runtime.session(session).send(text).stream())

    try:
        yield partial(in_thread, ask)
    finally:
        await in_thread(stack.close)
