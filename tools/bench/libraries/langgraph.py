"""LangChain's agent on LangGraph, with its SQLite checkpoints written before each step."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from tools.bench.libraries import Ask, Setting


@asynccontextmanager
async def open_library(setting: Setting) -> AsyncIterator[Ask]:
    model = ChatOpenAI(model="chat", base_url=setting.model_url, api_key="none")
    async with AsyncSqliteSaver.from_conn_string(f"{setting.state}/graph.sqlite") as saver:
        agent = create_agent(
            model, setting.tools, system_prompt=setting.instructions, checkpointer=saver
        )

        async def ask(session: str, text: str) -> list[str]:
            stream = agent.astream(
                {"messages": [{"role": "user", "content": text}]},
                {"configurable": {"thread_id": session}},
                stream_mode="messages",
                durability="sync",
            )
            return [
                chunk.content
                async for chunk, origin in stream
                if origin["langgraph_node"] == "model" and chunk.content
            ]

        yield ask
