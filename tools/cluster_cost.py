"""Measure the database's work for each turn: python tools/cluster_cost.py URL

Each node is a process with a model that answers at once, and with sessions that take turns without
a pause. With --roaming all nodes send to the same sessions. The database must be an empty one on
this machine, such as tools/postgres.sh starts. It reads /proc, so it needs Linux.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psycopg
import trio

import turnkeeper
from turnkeeper.testing import ScriptedModel

TEXT = "The quick brown fox jumps over the lazy dog. " * 4
_COUNTERS = """SELECT pg_current_wal_lsn() - '0/0', pg_database_size(datname), xact_commit
FROM pg_stat_database WHERE datname = current_database()"""


def run_node(url: str, keys: list[str], turns: int) -> float:
    """Returns the CPU seconds that it took."""

    async def converse(session: turnkeeper.Session) -> None:
        for _ in range(turns):
            await (await session.send(TEXT)).reply()

    async def serve(state: str) -> float:
        models = [ScriptedModel(otherwise=TEXT)]
        async with turnkeeper.open_runtime(state, database=url, models=models) as runtime:
            began = time.process_time()
            async with trio.open_nursery() as nursery:
                for key in keys:
                    nursery.start_soon(converse, runtime.session(key))
            return time.process_time() - began

    with tempfile.TemporaryDirectory() as state:
        return trio.run(serve, state)


def counters(database: psycopg.Connection[Any]) -> list[float]:
    """The server's CPU seconds, bytes of log and of tables, and commits."""

    def stat(pid: object) -> list[str]:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

    time.sleep(1)  # Until the nodes' backends have reported and gone.
    pids = [pid for (pid,) in database.execute("SELECT pid FROM pg_stat_activity")]
    postmaster = stat(database.info.backend_pid)[1]
    ticks = sum(int(field) for pid in (postmaster, *pids) for field in stat(pid)[11:15])
    (stored,) = database.execute(_COUNTERS)
    return [ticks / os.sysconf("SC_CLK_TCK"), *map(float, stored)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--sessions", type=int, default=128, help="on each node")
    parser.add_argument("--turns", type=int, default=40, help="of each session, from each node")
    parser.add_argument("--roaming", action="store_true")
    options = parser.parse_args()
    url = options.url
    with ProcessPoolExecutor(options.nodes) as pool, psycopg.connect(url, autocommit=True) as db:
        if db.execute("SELECT to_regclass('sessions')").fetchone() != (None,):
            parser.error("this would add sessions to a database that is in use")
        pool.submit(run_node, url, [], 0).result()
        before, began, nodes = counters(db), time.monotonic(), []
        for node in range(options.nodes):
            keys = [f"s{0 if options.roaming else node}-{n}" for n in range(options.sessions)]
            nodes.append(pool.submit(run_node, url, keys, options.turns))
        node_seconds, seconds = sum(node.result() for node in nodes), time.monotonic() - began
        turns = options.nodes * options.sessions * options.turns
        cpu, log, size, commits = (
            (b - a) / turns for a, b in zip(before, counters(db), strict=True)
        )
    print(
        f"{turns / seconds:.0f} turns/s. Each: {node_seconds / turns * 1000:.2f} ms of node CPU, "
        f"{cpu * 1000:.2f} ms of database CPU, {commits:.2f} transactions, "
        f"{log / 1000:.1f} kB of WAL, {size / 1000:.1f} kB stored"
    )


if __name__ == "__main__":
    main()
