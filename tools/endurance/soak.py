"""Steady load from clients that stall, vanish and reconnect. Nothing may grow."""

import asyncio
import re
import statistics
import time
import urllib.request
from collections import Counter
from itertools import count

import psutil

from tools.bench.client import TOKEN, Client, key_of
from tools.bench.script import Script, WrongAnswerError
from tools.bench.trial import Trial

CHATTY_SESSIONS = 20
ALLOWED_GROWTH = 1.02
SAMPLES = 40


async def soak(trial: Trial, minutes: float, sessions: int, descriptors: int | None) -> None:
    """Many sessions and unruly clients, watching memory, descriptors and tasks."""
    await trial.prepare(window=4000, truncateAfterCompaction=True)
    limit = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"] if descriptors else []
    await trial.start([*limit, *trial.command])
    trial.clients.pop().close()
    client, done = await trial.connect(scoped=True), Counter[str]()
    seconds = minutes * 60

    async def visit(number: int) -> None:
        name = f"row-{number % sessions}"
        if number >= sessions:  # Or its context or its row would grow, and memory with them.
            await client.call("sessions.delete", key=key_of(name))
        await client.turn(name, Script(f"v{number}", calls_tool=number % 50 == 0))
        done["turns"] += 1

    async def visit_all() -> None:
        """Each session three times. Its actor retires in between."""
        began = time.monotonic()
        for number in count():
            await asyncio.sleep(began + number * seconds / 3 / sessions - time.monotonic())
            group.create_task(visit(number))

    async def chat(name: str) -> None:
        for number in count():
            await client.turn(name, Script(f"{name}.{number}", pace_ms=10))
            done["turns"] += 1
            await asyncio.sleep(5)

    async def misbehave(kind: str) -> None:
        for number in count():
            unruly = await Client.open(trial._port)
            if kind == "stalled":
                unruly._socket.transport.pause_reading()
                await asyncio.sleep(90)
            else:
                await unruly.send(f"vanishing-{number % 10}", Script(f"gone.{number}", pace_ms=20))
            unruly.close()
            done[kind] += 1
            await asyncio.sleep(0.5)

    samples = []
    async with asyncio.TaskGroup() as group:
        work = [visit_all(), *map(misbehave, ["stalled", "stalled", "vanished"])]
        work += [chat(f"chat-{number}") for number in range(CHATTY_SESSIONS)]
        tasks = list(map(group.create_task, work))
        for _ in range(SAMPLES):
            await asyncio.sleep(seconds / SAMPLES)
            samples.append(await asyncio.to_thread(_sample, trial))
            print(samples[-1], dict(done), flush=True)
        for task in tasks:
            task.cancel()

    # By the half-way mark every session exists, and actors retire as fast as they start.
    quarter = SAMPLES // 4
    for name in samples[0]:
        before = statistics.median(sample[name] for sample in samples[-2 * quarter : -quarter])
        after = statistics.median(sample[name] for sample in samples[-quarter:])
        print(f"{name}: {before:,.0f} in the third quarter, {after:,.0f} in the last")
        if after > before * ALLOWED_GROWTH + 5:
            raise WrongAnswerError(f"{name} grew.")


def _sample(trial: Trial) -> dict[str, int]:
    url, headers = f"http://127.0.0.1:{trial._port}/metrics", {"Authorization": f"Bearer {TOKEN}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=60) as page:
        tasks = re.search(r"^turnkeeper_tasks (\d+)", page.read().decode(), re.MULTILINE)
    return {
        "memory_mb": round(trial.memory_mb()),
        "descriptors": psutil.Process(trial._processes[-1].pid).num_fds(),
        "tasks": int(tasks[1]),
    }
