"""Loops that put load on a target and time it. They run on trio and on asyncio."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import NamedTuple

import anyio

from tools.bench.script import Script

TURNS_PER_SESSION = 50

Turn = Callable[[str, Script], Awaitable[float]]
"""Takes a session's name, checks the reply, and returns the seconds that it took."""
Record = Callable[[str, float, str], None]
"""Takes a figure's name, value and unit."""


class Load(NamedTuple):
    samples: list[float]
    seconds: float

    @property
    def rate(self) -> float:
        return len(self.samples) / self.seconds

    def ms(self, percent: float) -> float:
        return percentile_ms(self.samples, percent)


def percentile_ms(seconds: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is a time that was really seen."""
    return 1000 * sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1]


async def timed(work: Awaitable[object]) -> float:
    began = time.monotonic()
    await work
    return time.monotonic() - began


async def repeat(
    step: Callable[[int, int], Awaitable[float]], seconds: float, workers: int = 1
) -> Load:
    """Each worker calls `step(worker, number)` until the time is up, and at least once."""
    samples, began = list[float](), time.monotonic()

    async def work(worker: int) -> None:
        for number in count():
            samples.append(await step(worker, number))
            if time.monotonic() - began > seconds:
                return

    async with anyio.create_task_group() as tasks:
        for worker in range(workers):
            tasks.start_soon(work, worker)
    return Load(samples, time.monotonic() - began)


def nth_turn(name: str, number: int, tool_every: int = 0) -> tuple[str, Script]:
    """A talker moves on to a new session now and then, so a faster target has no longer past."""
    session, earlier = divmod(number, TURNS_PER_SESSION)
    calls_tool = bool(tool_every) and number % tool_every == 0
    return f"{name}-{session}", Script(f"{name}.{number}", earlier, calls_tool=calls_tool)


async def converse(
    turn: Turn, name: str, seconds: float, sessions: int = 1, tool_every: int = 0
) -> Load:
    def step(worker: int, number: int) -> Awaitable[float]:
        return turn(*nth_turn(f"{name}{worker}", number, tool_every))

    return await repeat(step, seconds, sessions)
