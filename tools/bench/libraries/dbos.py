"""Pydantic AI in DBOS workflows, on SQLite. A session is a durable object that holds its history.

The pieces of a reply reach the caller in memory. A DBOS stream would write each to the database.
"""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, DurableObject
from pydantic_ai import Agent, ModelMessagesTypeAdapter, RunContext
from pydantic_ai.durable_exec.dbos import DBOSDurability

from tools.bench.libraries import Ask, Setting
from tools.bench.libraries.pydantic import chat_model, read_text


@asynccontextmanager
async def open_library(setting: Setting) -> AsyncIterator[Ask]:
    url = f"sqlite:///{setting.state}/dbos.sqlite"
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False})
    streamed: dict[str, list[str]] = {}

    async def listen(context: RunContext[str], events: AsyncIterable[object]) -> None:
        streamed[context.deps].extend(await read_text(events))

    agent = Agent(
        chat_model(setting),
        name="bench",
        deps_type=str,
        instructions=setting.instructions,
        tools=[DBOS.step()(tool) for tool in setting.tools],
        capabilities=[DBOSDurability(event_stream_handler=listen)],
    )

    @DBOS.durable_object("session")
    class Session(DurableObject):
        @DBOS.workflow()
        async def answer(self, session: str, text: str) -> None:
            stored = await self.state.get_async("history", "[]")
            history = ModelMessagesTypeAdapter.validate_json(stored)
            result = await agent.run(text, message_history=history, deps=session)
            await self.state.set_async("history", result.all_messages_json())

    async def ask(session: str, text: str) -> list[str]:
        streamed[session] = []
        await Session.ref(session).answer(session, text)
        return streamed.pop(session)

    DBOS.launch()
    try:
        yield ask
    finally:
        DBOS.destroy()
