"""The same conversations from trio, from asyncio and from threads, and what a turn costs in each.

python three_ways.py SESSIONS TURNS_IN_EACH ROUNDS
"""

import asyncio
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory

import anyio
import trio

import turnkeeper
from turnkeeper.testing import ScriptedModel

SESSIONS, TURNS, ROUNDS = map(int, sys.argv[1:])
costs: dict[str, list[tuple[float, float]]] = {"trio": [], "asyncio": [], "threads": []}


async def with_a_loop(state_dir: str, way: str) -> None:
    async def talk(number: int) -> None:
        for _ in range(TURNS):
            run = await runtime.session(f"chat-{number}").send("Hello")
            await run.reply()

    async with turnkeeper.open_runtime(state_dir, models=[ScriptedModel()]) as runtime:
        with timed(way):
            async with anyio.create_task_group() as tasks:
                for number in range(SESSIONS):
                    tasks.start_soon(talk, number)


def with_threads(state_dir: str) -> None:
    def talk(number: int) -> None:
        for _ in range(TURNS):
            runtime.session(f"chat-{number}").send("Hello").reply()

    with (
        turnkeeper.open_runtime(state_dir, models=[ScriptedModel()]) as runtime,
        timed("threads"),
        ThreadPoolExecutor(SESSIONS) as pool,
    ):
        list(pool.map(talk, range(SESSIONS)))


@contextmanager
def timed(way: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    costs[way].append((SESSIONS * TURNS / wall, 1000 * cpu / (SESSIONS * TURNS)))


for _ in range(ROUNDS):
    with TemporaryDirectory() as folder:
        trio.run(with_a_loop, f"{folder}/trio", "trio")
        asyncio.run(with_a_loop(f"{folder}/asyncio", "asyncio"))
        with_threads(f"{folder}/threads")

for way, rounds in costs.items():
    rate, cpu_ms = map(median, zip(*rounds, strict=True))
    print(f"{way:8}{rate:6.0f} turns/s{cpu_ms:6.2f} ms of CPU a turn")
