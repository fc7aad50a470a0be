"""What work in the background costs those who are talking."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count

from tools.bench.client import Client, key_of
from tools.bench.load import nth_turn, percentile_ms
from tools.bench.model import SUMMARY_LOG
from tools.bench.script import Script, expect
from tools.bench.state import STORE, Past, expired_rows, rows, transcript_of
from tools.bench.trial import Trial
from tools.bench.workloads import jobs

BYSTANDERS = 4
PAUSE_SECONDS = 0.02

Span = tuple[float, float]
Job = Callable[[Client], Awaitable[Sequence[Span] | None]]
"""It may return the spans in which it was at work. By default, that is all of its time."""


async def neighbours(trial: Trial) -> None:
    """Others' added delay during a compaction, an index build, a store rewrite and a clean-up."""
    long, large = Past("long", trial.size(10_000), 50), transcript_of("large", trial.size(20))
    wide, expired = rows(trial.size(2000), 40_000), trial.size(5000)
    cases: dict[str, tuple[Sequence[Past], Job]] = {
        f"compacting {long.messages:,} messages": ([long], partial(jobs.compact, past=long)),
        f"indexing {large.messages:,} messages": ([large], partial(jobs.search, past=large)),
        f"rewriting {len(wide):,} rows of 40 kB": (wide, lambda _: _two_rewrites(trial)),
        f"cleaning up {expired:,} rows": (
            expired_rows(expired),
            partial(jobs.clean_up, expired=expired),
        ),
    }
    calm = await turns_beside(trial, [], lambda _: asyncio.sleep(trial.bench.seconds * 0.4))
    usual = percentile_ms(calm, 99)
    trial.record("A bystander's turn, p99", usual, "ms")
    for name, (pasts, job) in cases.items():
        beside = await turns_beside(trial, pasts, job)
        trial.record(f"Added by {name}, p99", percentile_ms(beside, 99) - usual, "ms")
        trial.record(f"Added by {name}, worst", percentile_ms(beside, 100) - usual, "ms")


async def turns_beside(
    trial: Trial, pasts: Sequence[Past], job: Job, command: Sequence[str] = ()
) -> list[float]:
    """Start a new gateway, and time the bystanders' turns while `job` is at work on it."""
    await trial.prepare(pasts)
    client, turns, done = await trial.start_warm(command), list[Span](), asyncio.Event()

    async def talk(bystander: int) -> None:
        numbers = count()
        while not done.is_set():
            began = time.monotonic()
            seconds = await client.turn(*nth_turn(f"by{bystander}", next(numbers)))
            turns.append((began, began + seconds))
            await asyncio.sleep(PAUSE_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        for bystander in range(BYSTANDERS):
            tasks.create_task(talk(bystander))
        await asyncio.sleep(0.2)  # They open their connections to the model.
        began = time.monotonic()
        spans = await job(client) or [(began - PAUSE_SECONDS, time.monotonic())]
        done.set()
    return _split(turns, spans)[0]


async def _two_rewrites(trial: Trial) -> list[Span]:
    """The bystanders' turns cause them. Each is taken to fill the half second up to its rename."""
    spans, store = [], trial.state / STORE
    for _ in range(2):
        before = store.stat().st_mtime_ns
        while store.stat().st_mtime_ns == before:  # noqa: ASYNC110 - another process writes it
            await asyncio.sleep(0.02)
        spans.append((time.monotonic() - 0.5, time.monotonic() + 0.1))
        await asyncio.sleep(0.1)
    return spans


def _split(turns: Sequence[Span], spans: Sequence[Span]) -> tuple[list[float], list[float]]:
    """The lengths of the turns that overlap a span, and of the others."""
    during, outside = list[float](), list[float]()
    for began, ended in turns:
        overlaps = any(began <= end and start <= ended for start, end in spans)
        (during if overlaps else outside).append(ended - began)
    return during, outside


async def summary(trial: Trial) -> None:
    """A session's own turns during a 5 s summary of it, and outside one."""
    past = Past("talk", 1300 if trial.bench.quick else 1000)
    await trial.prepare([past], window=160_000, reserveTokens=80_000, model="mock/slow-summary")
    client, log = await trial.start_warm(), trial.bench.scratch / SUMMARY_LOG
    log.write_text("")
    turns, spans = list[Span](), list[Span]()
    while not spans or time.monotonic() < spans[0][1] + 1:
        began = time.monotonic()
        turns.append((began, began + await client.turn("talk", Script(f"talk.{len(turns)}"))))
        await asyncio.sleep(PAUSE_SECONDS)
        if not spans and (times := log.read_text().split()):
            spans = [(float(times[0]), float(times[1]) + 0.1)]  # Storing it counts too.
    stored = await client.call("sessions.compaction.list", key=key_of("talk"))
    expect("The summaries stored", len(stored["checkpoints"]), 1)
    since = sum(began > spans[0][0] for began, _ in turns)
    await client.turn("talk", Script("talk.last", earlier=since))  # All are still in the context.
    during, outside = _split(turns, spans)
    trial.record("A turn during a 5 s summary, p99", percentile_ms(during, 99), "ms")
    trial.record("A turn outside one, p99", percentile_ms(outside, 99), "ms")
