"""How costs grow with size."""

import asyncio
import time
import timeit
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

import trio

from tools.bench.client import key_of
from tools.bench.load import percentile_ms, timed
from tools.bench.script import Script, WrongAnswerError, expect
from tools.bench.state import WIDE_WINDOW, Past, expired_rows, write_config
from tools.bench.trial import Trial
from tools.bench.workloads import jobs
from turnkeeper.compaction.budget import Budget, total_tokens
from turnkeeper.compaction.cut import plan_cut
from turnkeeper.compaction.job import Job
from turnkeeper.config.schema import CompactionConfig
from turnkeeper.plugins.registry import load_plugins
from turnkeeper.runtime.opening import open_runtime

Measure = Callable[[Trial, int], Awaitable[dict[str, float]]]
"""Does some jobs at a size, and gives the seconds of each by its name."""


async def marathon(trial: Trial) -> None:
    """One conversation of 10,000 turns on an 8k window; every fiftieth calls a tool."""
    await trial.prepare(window=8192)
    trial.app = "one_tool_on_trio"  # So that the memory is the gateway's, without asyncio's.
    client, total = await trial.start_warm(), trial.size(10_000)
    seconds, failures, early_mb = list[float](), list[str](), 0.0
    for number in range(total):
        script = Script(f"lap.{number}", calls_tool=number % 50 == 25)
        try:
            seconds.append(await client.turn("marathon", script))
        except WrongAnswerError as error:
            failures.append(str(error))
        if number == total // 10:
            early_mb = trial.memory_mb()
    name = f"{total:,} turns on an 8k window"
    trial.record(f"{name}: failed", len(failures), "turns")
    first, last = percentile_ms(seconds[:100], 50), percentile_ms(seconds[-100:], 50)
    trial.record(f"{name}: the first 100, p50", first, "ms")
    trial.record(f"{name}: the last 100 against the first", last / first, "×")
    trial.record(f"{name}: memory after a tenth", early_mb, "MB")
    trial.record(f"{name}: memory at the end", trial.memory_mb(), "MB")
    expect("The failures", failures, [])
    stored = await client.call("sessions.compaction.list", key=key_of("marathon"))
    expect("It was compacted", bool(stored["checkpoints"]), True)


async def scaling(trial: Trial) -> None:
    """Fork, search, planning a compaction, clean-up and recovery, at a size and at ten times it."""
    for measure, usual, things in (
        (_fork, 100, "messages"),  # Past 100,000 tokens, a fork starts empty.
        (_conversation, 2 * max(trial.size(500), 100), "messages"),
        (_clean_up, trial.size(500), "rows"),
        (_recovery, trial.size(100), "runs"),
    ):
        await record_growth(trial, measure, usual, things)


async def record_growth(trial: Trial, measure: Measure, usual: int, things: str) -> None:
    small, large = await measure(trial, usual), await measure(trial, 10 * usual)
    for name in small:
        trial.record(f"{name}, {usual:,} {things}", 1000 * small[name], "ms")
        trial.record(f"{name}, {10 * usual:,} {things}", 1000 * large[name], "ms")
        trial.record(f"{name}: growth for ten times as many", large[name] / small[name], "×")


async def _fork(trial: Trial, messages: int) -> dict[str, float]:
    await trial.prepare([past := Past("past", messages)])
    return {"Fork": await timed(jobs.fork(await trial.start_warm(), past))}


async def _conversation(trial: Trial, messages: int) -> dict[str, float]:
    past, small = Past("past", messages), Past("small", 20)
    await trial.prepare([past, small])
    planning = await asyncio.to_thread(trio.run, _planning, trial.state, past)
    client = await trial.start_warm()
    await jobs.search(client, small)
    return {
        "First search": await timed(jobs.search(client, past)),
        "Later search": median([await timed(jobs.search(client, past)) for _ in range(9)]),
        "Planning a compaction": planning,
        "A whole compaction": await timed(jobs.compact(client, past)),
    }


async def _planning(state: Path, past: Past) -> float:
    """No method plans without summarising, so this calls the planner itself."""
    async with open_runtime(state, resume=False) as runtime:
        context = await runtime.session(past.session).context()
    config = CompactionConfig()
    job = Job(
        session_key=key_of(past.session),
        context=context,
        budget=Budget.of(WIDE_WINDOW, config),
        config=config,
        reason="threshold",
        models=(),
        overhead_tokens=0,
        tokens_before=total_tokens(context.messages),
        plugins=load_plugins(()),
    )
    cut = plan_cut(job)
    expect("The messages planned for", len(cut.leaving) + len(cut.kept), past.messages)
    return median(timeit.repeat(lambda: plan_cut(job), number=1, repeat=9))


async def _clean_up(trial: Trial, expired: int) -> dict[str, float]:
    await trial.prepare(expired_rows(expired))
    return {"Clean-up": await timed(jobs.clean_up(await trial.start_warm(), expired))}


async def _recovery(trial: Trial, runs: int) -> dict[str, float]:
    """From a start after `kill -9` until every acknowledged message has its reply."""
    await trial.prepare(url=trial.bench.model_url.replace("/v1", "/silent/v1"))
    client = await trial.start()
    scripts = {f"crash-{number}": Script(f"crash.{number}") for number in range(runs)}
    run_ids = await asyncio.gather(*map(client.send, scripts, scripts.values()))
    await trial.settle()
    trial.kill()
    write_config(trial.state, trial.target, trial.bench.model_url)
    began, client = time.monotonic(), await trial.start()
    for run_id in run_ids:
        await client.call("agent.wait", runId=run_id, timeoutMs=60_000)
    seconds = time.monotonic() - began
    for session, script in scripts.items():
        expect("The history", await client.history(session), [script.message, script.reply])
    return {"Recovery after a crash": seconds}
