"""The realistic turn, which is the same for every target.

A session with 8,000 tokens of conversation and ten tools on offer gets a message. The model calls
one tool, then streams 400 chunks at 100 a second, over TLS. The mock refuses a request that has
less, and the caller reads the reply as it comes.
"""

from collections.abc import Callable

import anyio

from tools.bench.load import Record, Turn, percentile_ms
from tools.bench.script import Script

SESSIONS = 64
EARLIER_TURNS, EARLIER_WORDS = 8, 620
CHUNKS, PACE_MS = 400, 10
SPREAD_SECONDS = 1
"""The sessions start evenly over this time, so that their chunks do not arrive together."""


async def record_realistic_turns(
    turn: Turn, sessions: int, seconds: float, cpu_seconds: Callable[[], float], record: Record
) -> None:
    """Each session takes as many turns as fit in `seconds`, and at least one."""
    model_seconds = (CHUNKS + 1) * PACE_MS / 1000
    rounds, late = max(1, int(seconds / model_seconds)), list[float]()

    async def make_past(number: int) -> None:
        for earlier in range(EARLIER_TURNS):
            script = Script(f"past.{number}.{earlier}", earlier, extra_words=EARLIER_WORDS)
            await turn(f"real-{number}", script)

    async def talk(number: int) -> None:
        await anyio.sleep(SPREAD_SECONDS * number / sessions)
        for earlier in range(EARLIER_TURNS, EARLIER_TURNS + rounds):
            name = f"real.{number}.{earlier}"
            script = Script(name, earlier, CHUNKS, PACE_MS, calls_tool=True, is_realistic=True)
            late.append(await turn(f"real-{number}", script) - model_seconds)

    await turn("real-warm", Script("warm", chunks=20, pace_ms=PACE_MS, calls_tool=True))
    for phase in (make_past, talk):
        began = cpu_seconds()
        async with anyio.create_task_group() as tasks:
            for number in range(sessions):
                tasks.start_soon(phase, number)
    record("CPU for a realistic turn", 1000 * (cpu_seconds() - began) / len(late), "ms")
    record(f"Its end is late, {sessions} at once, p50", percentile_ms(late, 50), "ms")
    record(f"Its end is late, {sessions} at once, p99", percentile_ms(late, 99), "ms")
