"""Very many open waits: what they cost at rest, and how they expire."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

import msgspec

from tools.bench.client import Client, key_of
from tools.bench.script import Script, expect
from tools.bench.state import rows
from tools.bench.trial import Trial
from turnkeeper.runs.record import Request
from turnkeeper.runs.waits import DEFAULT_SECONDS, Wait
from turnkeeper.storage.sql.waits import Opening

WAITS, SESSIONS, FEW = 100_000, 10_000, 10


async def waits(trial: Trial) -> None:
    """100,000 open waits in 10,000 sessions: a start, idling, and ten and then all expiring."""
    total, sessions = trial.size(WAITS), trial.size(SESSIONS)
    await trial.prepare(rows(sessions))
    await trial.start()  # This makes the journal.
    await trial.stop()
    without = await _at_rest(trial)
    _open_waits(trial, total, sessions)
    names = (("Start", "ms"), ("CPU to start", "ms"), ("Memory", "MB"), ("Idle CPU", "ms a second"))
    for (name, unit), before, after in zip(names, without, await _at_rest(trial), strict=True):
        trial.record(f"{name}, {sessions:,} sessions and no wait", before, unit)
        trial.record(f"{name}, with {total:,} open waits", after, unit)

    client, due = await _start_with_due(trial, FEW)
    await _until_open(client, lambda first: first == f"wait_{FEW:016x}")
    trial.record(f"{FEW} of {total:,} waits have expired after", 1000 * (time.time() - due), "ms")
    await trial.stop()

    client, due = await _start_with_due(trial, total)
    await _until_open(client, lambda first: first is None)
    trial.record(f"All {total:,} waits have expired after", 1000 * (time.time() - due), "ms")
    turns, most_mb, began, before = [], 0.0, time.monotonic(), _followed_up(trial)
    while (seconds := time.monotonic() - began) < 2 * trial.bench.seconds or not turns:
        asked = time.monotonic()
        await client.turn("person", Script(f"person.{len(turns)}", len(turns)))
        turns.append(time.monotonic() - asked)
        most_mb = max(most_mb, trial.memory_mb())
        await asyncio.sleep(0.1)
    trial.record("Their follow-ups", (_followed_up(trial) - before) / seconds, "/s")
    trial.record("A person's turn meanwhile, p50", 1000 * median(turns), "ms")
    trial.record("Memory meanwhile, at most", most_mb, "MB")


async def _at_rest(trial: Trial) -> tuple[float, ...]:
    """The quickest of three starts, and the memory and the CPU when idle."""
    starts, start_cpus = [], []
    for _ in range(3):
        trial.kill()
        await trial.start()
        starts.append(1000 * trial.start_seconds)
        start_cpus.append(1000 * trial.cpu_seconds())
    await trial.settle()
    cpu = trial.cpu_seconds()
    await asyncio.sleep(trial.bench.seconds)
    figures = (
        min(starts),
        min(start_cpus),
        trial.memory_mb(),
        1000 * (trial.cpu_seconds() - cpu) / trial.bench.seconds,
    )
    await trial.stop()
    return figures


def _journal(trial: Trial) -> closing[sqlite3.Connection]:
    (path,) = trial.state.rglob("journal.sqlite")
    return closing(sqlite3.connect(path))


def _open_waits(trial: Trial, total: int, sessions: int) -> None:
    now_ms = int(time.time() * 1000)

    def row(number: int) -> tuple[object, ...]:
        wait = Wait(
            id=f"wait_{number:016x}",
            kind="approval",
            approver="operator",
            session_key=key_of(f"row-{number % sessions}"),
            run_id=f"run-{number}",
            call_id=f"call-{number}",
            tool="refund",
            arguments={"order": f"A{number}", "dollars": 25},
            created_at=now_ms,
            expires_at=now_ms + DEFAULT_SECONDS * 1000,
        )
        opening = msgspec.json.encode(Opening(wait, Request(text=""), needs_code=False))
        return number + 1, wait.id, wait.session_key, wait.run_id, wait.expires_at, opening

    statement = """INSERT INTO waits (number, id, session_key, run_id, stage, due_at, opening)
    VALUES (?, ?, ?, ?, 'open', ?, ?)"""
    with _journal(trial) as journal, journal:
        journal.executemany(statement, map(row, range(total)))


async def _start_with_due(trial: Trial, count: int) -> tuple[Client, float]:
    """Have the first `count` waits expire soon after the start. Returns at that time."""
    due = time.time() + 2 + 4 * trial.start_seconds
    with _journal(trial) as journal, journal:
        statement = "UPDATE waits SET due_at = ? WHERE stage = 'open' AND number <= ?"
        journal.execute(statement, (int(due * 1000), count))
    client = await trial.start()
    expect("The gateway is up before they expire", time.time() < due, True)
    await asyncio.sleep(due - time.time())
    return client, due


async def _until_open(client: Client, is_done: Callable[[str | None], bool]) -> None:
    """`is_done` is given the id of the oldest open wait."""
    while True:
        listed = (await client.call("waits.list", limit=1))["waits"]
        if is_done(listed[0]["id"] if listed else None):
            return
        await asyncio.sleep(0.005)


def _followed_up(trial: Trial) -> int:
    """How many follow-ups have ended. Each must have given its reply."""
    with _journal(trial) as journal:
        outcomes = journal.execute("SELECT outcome FROM waits WHERE outcome IS NOT NULL").fetchall()
    statuses = {msgspec.json.decode(outcome)["status"] for (outcome,) in outcomes}
    expect("The follow-ups that did not reply", statuses - {"reply"}, set())
    return len(outcomes)
