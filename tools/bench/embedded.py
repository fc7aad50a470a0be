"""Turns through a library, in a process of its own. Prints its figures as JSON."""

import json
import sys
import time
from importlib import import_module

import anyio
import psutil

from tools.bench.libraries import Setting
from tools.bench.load import Load, Record, Turn, converse
from tools.bench.realistic import record_realistic_turns
from tools.bench.script import Script
from tools.bench.shop import INSTRUCTIONS, TEN_TOOLS, look_up

LIBRARIES = {
    "turnkeeper-trio": "awaited",
    "turnkeeper-asyncio": "awaited",
    "turnkeeper-threads": "threads",
    "agents-sdk": "agents_sdk",
    "pydantic-ai": "pydantic",
    "langgraph": "langgraph",
    "dbos": "dbos",
}
"""Each target's module in `libraries/`."""


async def record_idle_turns(turn: Turn, seconds: float, record: Record) -> None:
    plain = await converse(turn, "alone", seconds * 0.4)
    record("One turn, p50", plain.ms(50), "ms")
    with_tool = await converse(turn, "tool", seconds * 0.2, tool_every=1)
    record("One turn with a tool call, p50", with_tool.ms(50), "ms")


def record_busy_turns(load: Load, sessions: int, cpu: float, mb: float, record: Record) -> None:
    record(f"Durable turns, {sessions} sessions", load.rate, "/s")
    record(f"CPU per turn, {sessions} sessions", 1000 * cpu / len(load.samples), "ms")
    record(f"Memory, {sessions} busy sessions", mb, "MB")


def _record(name: str, value: float, unit: str) -> None:
    print(json.dumps([name, value, unit]), flush=True)


async def _turns(turn: Turn, sessions: int, seconds: float) -> None:
    await converse(turn, "warm", 0, sessions=3)
    await record_idle_turns(turn, seconds, _record)
    cpu = time.process_time()
    load = await converse(turn, "busy", seconds, sessions)
    mb = psutil.Process().memory_info().rss / 1e6
    record_busy_turns(load, sessions, time.process_time() - cpu, mb, _record)


async def _measure(work: str, target: str, setting: Setting, sessions: int, seconds: float) -> None:
    library = import_module(f"tools.bench.libraries.{LIBRARIES[target]}")
    async with library.open_library(setting) as ask:

        async def turn(session: str, script: Script) -> float:
            began = time.monotonic()
            pieces = await ask(session, script.message)
            elapsed = time.monotonic() - began
            script.check(pieces)
            return elapsed

        if work == "realistic":
            await record_realistic_turns(turn, sessions, seconds, time.process_time, _record)
        else:
            await _turns(turn, sessions, seconds)


def main() -> None:
    work, target, state, url, sessions, seconds = sys.argv[1:]
    offer = (TEN_TOOLS, INSTRUCTIONS) if work == "realistic" else ([look_up], None)
    arguments = (work, target, Setting(state, url, *offer), int(sessions), float(seconds))
    anyio.run(_measure, *arguments, backend="trio" if target.endswith("trio") else "asyncio")


if __name__ == "__main__":
    main()
