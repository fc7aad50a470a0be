"""Pydantic AI. It comes with no store on disk, so each run's new messages are a row in SQLite."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager

import aiosqlite
from pydantic_ai import Agent, ModelMessagesTypeAdapter
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tools.bench.libraries import Ask, Setting

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE runs (session TEXT, messages BLOB);
CREATE INDEX runs_by_session ON runs (session);
"""


def chat_model(setting: Setting) -> OpenAIChatModel:
    return OpenAIChatModel("chat", provider=OpenAIProvider(setting.model_url, api_key="none"))


async def read_text(events: AsyncIterable[object]) -> list[str]:
    pieces = []
    async for event in events:
        match event:
            case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                pieces.append(text)
            case PartStartEvent(part=TextPart(content=text)):
                pieces.append(text)
    return pieces


@asynccontextmanager
async def open_library(setting: Setting) -> AsyncIterator[Ask]:
    agent = Agent(chat_model(setting), instructions=setting.instructions, tools=setting.tools)
    async with aiosqlite.connect(f"{setting.state}/runs.sqlite", isolation_level=None) as database:
        await database.executescript(_SCHEMA)

        async def ask(session: str, text: str) -> list[str]:
            query = "SELECT messages FROM runs WHERE session = ? ORDER BY rowid"
            history = [
                message
                for (run,) in await database.execute_fetchall(query, [session])
                for message in ModelMessagesTypeAdapter.validate_json(run)
            ]
            pieces = []

            async def listen(_: object, events: AsyncIterable[object]) -> None:
                pieces.extend(await read_text(events))

            result = await agent.run(text, message_history=history, event_stream_handler=listen)
            row = [session, result.new_messages_json()]
            await database.execute("INSERT INTO runs VALUES (?, ?)", row)
            return pieces

        yield ask
