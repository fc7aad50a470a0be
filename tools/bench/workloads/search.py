"""Searching all sessions."""

import asyncio
import time
from itertools import count
from typing import Any

from tools.bench.client import Client, key_of
from tools.bench.load import converse, repeat, timed
from tools.bench.script import Script, expect, words
from tools.bench.state import Past
from tools.bench.trial import Trial

_HITS = 20


class Ticket(Past):
    """A session with words of its own, words that all have, and an order number."""

    def text(self, number: int) -> str:
        opening = (f"My parcel for ORD-{self.session} is late.", "Sorry, here is a refund.")
        return " ".join([*opening[number : number + 1], *words(f"{self.session} {number}", 20)])


async def search(trial: Trial) -> None:
    """100,000 sessions of four messages: building their index, and searching it."""
    total = trial.size(100_000)
    await trial.prepare([Ticket(str(100_000 + number), messages=4) for number in range(total)])
    client = await trial.start_warm()
    seconds, numbers = trial.bench.seconds * 0.15, count()
    trial.record("A turn before any search, p50", await _turn_ms(client, "before", seconds), "ms")

    began = time.monotonic()
    answer = await client.call("sessions.search", query="parcel")
    trial.record("The first search's partial answer", 1000 * (time.monotonic() - began), "ms")
    trial.record(
        "A turn while it is indexing, p50", await _turn_ms(client, "during", seconds), "ms"
    )
    while "indexing" in answer:
        await asyncio.sleep(0.05 if trial.bench.quick else 1)
        answer = await client.call("sessions.search", query="parcel")
    trial.record(f"Indexing {total:,} sessions", time.monotonic() - began, "s")
    trial.record("A turn afterwards, p50", await _turn_ms(client, "after", seconds), "ms")

    async def hits(query: str) -> list[Any]:
        answer = await client.call("sessions.search", query=query, limit=_HITS)
        expect("Whether it is still indexing", "indexing" in answer, False)
        return list(answer["results"])

    async def rare(*_: int) -> float:
        session = str(100_000 + next(numbers) * 7919 % total)
        await client.turn(f"talker-{session}-{next(numbers)}", Script("between"))
        began = time.monotonic()
        found = await hits(f"refund ord-{session}")
        expect("The sessions found", [hit["sessionKey"] for hit in found], [key_of(session)])
        return time.monotonic() - began

    async def common(query: str) -> None:
        expect("The number of hits", len(await hits(query)), _HITS)

    await hits("parcel")
    loads = {
        "one of them has the words, just after a turn": await repeat(rare, seconds),
        "all have the words": await repeat(lambda *_: timed(common("late parcel")), seconds),
        "all have them apart": await repeat(lambda *_: timed(common("parcel refund")), seconds),
    }
    for name, load in loads.items():
        trial.record(f"A search of {total:,} sessions, {name}, p95", load.ms(95), "ms")


async def _turn_ms(client: Client, name: str, seconds: float) -> float:
    return (await converse(client.turn, name, seconds)).ms(50)
