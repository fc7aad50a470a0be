"""Measure a turn's cost in a cluster, against as many lone nodes: python tools/cluster_cost.py URL

Each node is a process with a model that answers at once, and with sessions that take turns without
a pause. In each round the nodes first work apart, each in a schema of its own, and then together in
one schema. So both sides load the machine alike. The schemas are removed at the end.

The database must be on this machine, such as tools/postgres.sh starts. This reads /proc, so it
needs Linux.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any, NamedTuple

import psycopg
import trio

import turnkeeper
from turnkeeper.testing import ScriptedModel

TEXT = "The quick brown fox jumps over the lazy dog. " * 4
TOKEN = "cluster-cost"
SETTLE_SECONDS = 2.5
"""A node takes itself for one of a cluster until it has had time to meet the others."""
PATIENCE_SECONDS = 600
_COUNTERS = """SELECT pg_current_wal_lsn() - '0/0', pg_database_size(datname), xact_commit
FROM pg_stat_database WHERE datname = current_database()"""

Send = Callable[[str, str], Awaitable[turnkeeper.Run]]


class Cost(NamedTuple):
    """Of one turn."""

    node_ms: float
    database_ms: float
    wal_kb: float
    stored_kb: float
    transactions: float

    def __str__(self) -> str:
        return (
            f"{self.node_ms:.2f} ms of node CPU, {self.database_ms:.2f} ms of database CPU, "
            f"{self.transactions:.2f} transactions, {self.wal_kb:.1f} kB of WAL, "
            f"{self.stored_kb:.1f} kB stored"
        )


async def converse(send: Send, keys: list[str], turns: int) -> None:
    async def talk(key: str) -> None:
        for _ in range(turns):
            await (await send(key, TEXT)).reply()

    async with trio.open_nursery() as nursery:
        for key in keys:
            nursery.start_soon(talk, key)


def run_client(url: str, keys: list[str], turns: int) -> None:
    async def call() -> None:
        async with turnkeeper.connect(url, token=TOKEN) as client:
            await converse(client.send, keys, turns)

    trio.run(call)


def run_node(options: argparse.Namespace, schema: str, keys: list[str], line: Barrier) -> float:
    """Returns the CPU seconds from when all nodes are ready until all have had their turns."""
    storage = {"url": options.through or options.url, "schema": schema}
    config = {"storage": storage, "gateway": {"auth": {"token": TOKEN}}}

    async def serve(state: str) -> float:
        async with AsyncExitStack() as stack:
            models = [ScriptedModel(otherwise=TEXT)]
            opening = turnkeeper.open_runtime(state, config=config, models=models)
            runtime = await stack.enter_async_context(opening)
            work = partial(converse, lambda key, text: runtime.session(key).send(text))
            if options.listen:
                stack.enter_context(runtime.listen(lambda event: None))
            if options.gateways:
                opened = turnkeeper.open_gateway(runtime, port=0, host="127.0.0.1")
                url = (await stack.enter_async_context(opened)).url
                work = partial(trio.to_thread.run_sync, have_client_talk, url)
            await work([f"warm-up-{os.getpid()}"], 2)
            await trio.sleep(SETTLE_SECONDS)
            await trio.to_thread.run_sync(line.wait)  # Everyone is ready.
            await trio.to_thread.run_sync(line.wait)  # The server's counters have been read.
            began = time.process_time()
            await work(keys, options.turns)
            await trio.to_thread.run_sync(line.wait)
            return time.process_time() - began

    def have_client_talk(url: str, keys: list[str], turns: int) -> None:
        client.submit(run_client, url, keys, turns).result()

    with tempfile.TemporaryDirectory() as state, new_processes(1) as client:
        try:
            return trio.run(serve, state)
        except BaseException:
            line.abort()
            raise


def new_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def counters(database: psycopg.Connection[Any]) -> list[float]:
    """The server's CPU seconds, bytes of log and of tables, and commits."""

    def stat(pid: object) -> list[str]:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

    pids = [pid for (pid,) in database.execute("SELECT pid FROM pg_stat_activity")]
    postmaster = stat(database.info.backend_pid)[1]
    ticks = sum(int(field) for pid in (postmaster, *pids) for field in stat(pid)[11:15])
    (stored,) = database.execute(_COUNTERS)
    return [ticks / os.sysconf("SC_CLK_TCK"), *map(float, stored)]


def measure(
    options: argparse.Namespace, nodes: ProcessPoolExecutor, line: Barrier, *, together: bool
) -> Cost:
    name = f"cost_{os.urandom(4).hex()}"
    schemas = [name if together else f"{name}_{node}" for node in range(options.nodes)]
    with psycopg.connect(options.url, autocommit=True) as database:
        try:
            running = []
            for node, schema in enumerate(schemas):
                keys = [f"s{0 if options.roaming else node}-{n}" for n in range(options.sessions)]
                running.append(nodes.submit(run_node, options, schema, keys, line))
            try:
                line.wait()
                before = counters(database)
                line.wait()
                line.wait()
            finally:  # A node's own error says more than the broken barrier.
                node_seconds = sum(each.result() for each in running)
            time.sleep(0.5)  # Until the nodes' backends have reported and gone.
            cpu, log, size, commits = (
                after - was for was, after in zip(before, counters(database), strict=True)
            )
        finally:
            for schema in set(schemas):
                database.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
    turns = options.nodes * options.sessions * options.turns
    totals = (node_seconds * 1000, cpu * 1000, log / 1000, size / 1000, commits)
    return Cost(*(total / turns for total in totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url")
    add("--nodes", type=int, default=4)
    add("--sessions", type=int, default=128, help="on each node")
    add("--turns", type=int, default=15, help="of each session, from each node")
    add("--rounds", type=int, default=3)
    add("--gateways", action="store_true", help="each node serves a client over WebSocket")
    add("--roaming", action="store_true", help="all nodes send to the same sessions")
    add("--listen", action="store_true", help="every node listens to all events")
    add("--through", metavar="URL", help="a pooler in front of the database, for the nodes")
    options = parser.parse_args()
    rounds = []
    with new_processes(options.nodes) as nodes, multiprocessing.Manager() as shared:
        line = shared.Barrier(options.nodes + 1, timeout=PATIENCE_SECONDS)
        for _ in range(options.rounds):
            apart, together = (measure(options, nodes, line, together=t) for t in (False, True))
            print(f"{apart.node_ms:.2f} ms apart, {together.node_ms:.2f} ms together", flush=True)
            rounds.append((apart, together))
    for label, costs in zip(("Apart:   ", "Together:"), zip(*rounds, strict=True), strict=True):
        print(label, Cost(*map(statistics.median, zip(*costs, strict=True))))
    ratios = sorted(together.node_ms / apart.node_ms for apart, together in rounds)
    print(
        f"A turn on each of {options.nodes} nodes takes {statistics.median(ratios):.2f} times the "
        f"CPU that it does on as many lone ones ({ratios[0]:.2f} to {ratios[-1]:.2f})."
    )


if __name__ == "__main__":
    main()
