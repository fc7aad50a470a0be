"""Many sessions taking turns."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Sequence
from contextlib import ExitStack

from tools.bench import peers
from tools.bench.client import Client, key_of
from tools.bench.embedded import LIBRARIES, record_busy_turns, record_idle_turns
from tools.bench.load import converse, nth_turn, percentile_ms, repeat, timed
from tools.bench.realistic import record_realistic_turns
from tools.bench.script import Script, expect
from tools.bench.slow_disk import DELAY_SECONDS
from tools.bench.trial import Trial, python_module
from tools.bench.workloads.transports import Users

SESSIONS = 128


async def turns(trial: Trial) -> None:
    """One session, then 128: latency, turns a second, health and memory."""
    await trial.prepare()
    seconds, sessions = trial.bench.seconds, trial.size(SESSIONS)
    if trial.target in LIBRARIES:
        await _embedded(trial, "turns", trial.bench.model_url, sessions)
        return
    trial.app = "one_tool"
    client = await trial.start_warm()
    await record_idle_turns(client.turn, seconds, trial.record)
    probe, health, cpu = await trial.connect(), list[float](), trial.cpu_seconds()
    async with asyncio.TaskGroup() as tasks:
        busy = tasks.create_task(converse(client.turn, "busy", seconds, sessions))
        while not busy.done():
            health.append(await timed(probe.call("health")))
            await asyncio.sleep(0.1)
    cpu = trial.cpu_seconds() - cpu
    record_busy_turns(busy.result(), sessions, cpu, trial.memory_mb(), trial.record)
    trial.record("health under that load, p99", percentile_ms(health, 99), "ms")


async def realistic(trial: Trial) -> None:
    """64 turns at once, each with 8,000 tokens, ten tools, a call and 400 paced chunks over TLS."""
    await trial.prepare(url=trial.bench.model_tls_url)
    sessions = trial.size(trial.bench.realistic_sessions)
    if trial.target in LIBRARIES:
        await _embedded(trial, "realistic", trial.bench.model_tls_url, sessions)
        return
    trial.app = "shop"
    (await trial.start()).close()  # It would hear every event.
    with ExitStack() as connections:
        users = Users(trial, connections)
        turn = users.over_ai_sdk if trial.target == "turnkeeper-http" else users.over_websocket
        seconds = trial.bench.seconds
        await record_realistic_turns(turn, sessions, seconds, trial.cpu_seconds, trial.record)


async def _embedded(trial: Trial, work: str, url: str, sessions: int) -> None:
    arguments = (work, trial.target, trial.state, url, sessions, trial.bench.seconds)
    python = peers.PYTHON if trial.target in peers.PEER_LIBRARIES else sys.executable
    output = await trial.run(*python_module("embedded", python), *map(str, arguments))
    for line in output.splitlines():
        trial.record(*json.loads(line))


async def tls(trial: Trial) -> None:
    """The same turns, with TLS to the model."""
    await trial.prepare(url=trial.bench.model_tls_url)
    await _alone_then_busy(trial, await trial.start_warm(), "TLS to the model")


async def slow_disk(trial: Trial) -> None:
    """The same turns, with every sync delayed by 5 ms."""
    await trial.prepare()
    client = await trial.start_warm(python_module("slow_disk"))
    patch = await timed(client.call("sessions.patch", key=key_of("warm"), label="slow"))
    expect("A commit is delayed", patch >= DELAY_SECONDS, True)
    await _alone_then_busy(trial, client, "5 ms syncs")


async def _alone_then_busy(trial: Trial, client: Client, condition: str) -> None:
    seconds, sessions = trial.bench.seconds, trial.size(SESSIONS)
    alone = await converse(client.turn, "alone", seconds * 0.2)
    trial.record(f"One turn, {condition}, p50", alone.ms(50), "ms")
    await trial.connect()  # It hears every event, as the health probe of `turns` does.
    busy = await converse(client.turn, "busy", seconds, sessions)
    trial.record(f"Durable turns, {sessions} sessions, {condition}", busy.rate, "/s")


async def streams(trial: Trial) -> None:
    """Replies of 4 s at 50 chunks a second: 64 at once, and for Turnkeeper 512."""
    await trial.prepare()
    client = await trial.start_warm()
    chunks = 25 if trial.bench.quick else 200
    for count in map(trial.size, (64, 512) if trial.is_ours else (64,)):
        late = await _lateness(client, count, chunks, rounds=2 if count > 64 else 1)
        trial.record(f"Final event late, {count} streams, p99", percentile_ms(late, 99), "ms")


async def _lateness(client: Client, count: int, chunks: int, rounds: int) -> list[float]:
    """What each turn takes beyond the model's own time. Starts are spread over one reply."""
    duration, late = chunks / 50, list[float]()

    async def listen(number: int) -> None:
        await asyncio.sleep(duration * number / count)
        for earlier in range(rounds):
            script = Script(f"stream.{number}.{earlier}", earlier, chunks, pace_ms=20)
            late.append(await client.turn(f"stream{count}-{number}", script) - duration)

    await asyncio.gather(*map(listen, range(count)))
    return late


async def crowd(trial: Trial) -> None:
    """10,000 connections with session-scoped events, each with a live actor."""
    await trial.prepare()
    await trial.start_warm()
    count, sessions = trial.size(10_000), trial.size(SESSIONS)
    (first,) = trial.clients
    first.close()  # It would hear every event.
    talkers = [await trial.connect(scoped=True) for _ in range(sessions)]
    before = await _rate(talkers, "before", trial.bench.seconds)
    numbers = iter(range(count))

    async def admit() -> None:
        for number in numbers:
            client = await trial.connect(scoped=True)
            await client.turn(f"crowd-{number}", Script(f"crowd.{number}"))

    await asyncio.gather(*(admit() for _ in range(32)))
    among = await _rate(talkers, "among", trial.bench.seconds)
    await asyncio.gather(*(client.call("health") for client in trial.clients[1:]))  # Still open.
    trial.record(f"Memory, {count:,} connections and actors", trial.memory_mb(), "MB")
    trial.record(f"Durable turns among {count:,} connections", among, "/s")
    trial.record("The same, against no crowd", among / before, "×")


async def _rate(talkers: Sequence[Client], name: str, seconds: float) -> float:
    def step(worker: int, number: int) -> Awaitable[float]:
        return talkers[worker].turn(*nth_turn(f"{name}{worker}", number))

    return (await repeat(step, seconds, len(talkers))).rate
