"""The OpenAI Agents SDK, with its SQLite sessions."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

import agents
import openai

from tools.bench.libraries import Ask, Setting


@asynccontextmanager
async def open_library(setting: Setting) -> AsyncIterator[Ask]:
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=setting.model_url, api_key="none")
    agent = agents.Agent(
        "bench",
        instructions=setting.instructions,
        model=agents.OpenAIChatCompletionsModel("chat", client),
        tools=[agents.function_tool(tool) for tool in setting.tools],
    )
    stored = cache(lambda name: agents.SQLiteSession(name, f"{setting.state}/sessions.sqlite"))

    async def ask(session: str, text: str) -> list[str]:
        run = agents.Runner.run_streamed(agent, text, session=stored(session))
        return [
            event.data.delta
            async for event in run.stream_events()
            if event.type == "raw_response_event"
            and event.data.type == "response.output_text.delta"
        ]

    yield ask
