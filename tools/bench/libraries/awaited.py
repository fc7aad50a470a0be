"""Turnkeeper on trio or asyncio."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import turnkeeper
from tools.bench.libraries import Ask, Setting


@asynccontextmanager
async def open_library(setting: Setting) -> AsyncIterator[Ask]:
    async with turnkeeper.open_runtime(
        setting.state, tools=setting.tools, instructions=setting.instructions
    ) as runtime:

        async def ask(session: str, text: str) -> list[str]:
            run = await runtime.session(session).send(text)
            return [piece async for piece in run.stream()]

        yield ask
