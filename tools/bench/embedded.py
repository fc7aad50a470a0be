"""Turns through a library, in a process of its own. Prints its figures as JSON."""

import json
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache

import anyio
import psutil

from tools.bench.load import Load, Turn, converse
from tools.bench.script import Script, expect, look_up

Ask = Callable[[str, str], Awaitable[str]]
Record = Callable[[str, float, str], None]


@asynccontextmanager
async def _turnkeeper(state: str, url: str) -> AsyncIterator[Ask]:
    import turnkeeper

    async with turnkeeper.open_runtime(state, tools=[look_up]) as runtime:

        async def ask(session: str, text: str) -> str:
            run = await runtime.session(session).send(text)
            return "".join([piece async for piece in run.stream()])

        yield ask


@asynccontextmanager
async def _agents_sdk(state: str, url: str) -> AsyncIterator[Ask]:
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=url, api_key="none")
    model = agents.OpenAIChatCompletionsModel("chat", client)
    agent = agents.Agent("bench", model=model, tools=[agents.function_tool(look_up)])
    stored = cache(lambda session: agents.SQLiteSession(session, f"{state}/sessions.sqlite"))

    async def ask(session: str, text: str) -> str:
        run = agents.Runner.run_streamed(agent, text, session=stored(session))
        async for _ in run.stream_events():
            pass
        return str(run.final_output)

    yield ask


async def record_idle_turns(turn: Turn, seconds: float, record: Record) -> None:
    plain = await converse(turn, "alone", seconds * 0.4)
    record("One turn, p50", plain.ms(50), "ms")
    with_tool = await converse(turn, "tool", seconds * 0.2, tool_every=1)
    record("One turn with a tool call, p50", with_tool.ms(50), "ms")


def record_busy_turns(load: Load, sessions: int, cpu: float, mb: float, record: Record) -> None:
    record(f"Durable turns, {sessions} sessions", load.rate, "/s")
    record(f"CPU per turn, {sessions} sessions", 1000 * cpu / len(load.samples), "ms")
    record(f"Memory, {sessions} busy sessions", mb, "MB")


async def _measure(target: str, state: str, url: str, seconds: float, sessions: int) -> None:
    def record(name: str, value: float, unit: str) -> None:
        print(json.dumps([name, value, unit]))

    async with (_agents_sdk if target == "agents-sdk" else _turnkeeper)(state, url) as ask:

        async def turn(session: str, script: Script) -> float:
            began = time.monotonic()
            reply = await ask(session, script.message)
            elapsed = time.monotonic() - began
            expect("The reply", reply, script.reply)
            return elapsed

        await converse(turn, "warm", 0, sessions=3)
        await record_idle_turns(turn, seconds, record)
        cpu = time.process_time()
        load = await converse(turn, "busy", seconds, sessions)
        mb = psutil.Process().memory_info().rss / 1e6
        record_busy_turns(load, sessions, time.process_time() - cpu, mb, record)


if __name__ == "__main__":
    target, state, url, seconds, sessions = sys.argv[1:]
    backend = "trio" if target == "turnkeeper-trio" else "asyncio"
    anyio.run(_measure, target, state, url, float(seconds), int(sessions), backend=backend)
