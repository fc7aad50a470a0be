"""Measure a node on a database of very many sessions: python tools/many_rows.py URL

It has one real session take a turn, and copies that session with SQL. Then it starts a gateway,
and a runtime that does each kind of work. The database must be an empty one, such as
tools/postgres.sh starts, or one that this has filled. A million sessions take about 4 GB.
It reads /proc, so it needs Linux.
"""

import argparse
import json
import multiprocessing
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
import trio

import turnkeeper
from turnkeeper import Query
from turnkeeper.testing import ScriptedModel

MODEL_KEY = "agent:main:web:model:chat"
TEXT = "The quick brown fox jumps over the lazy dog."
FOLDER = "agents/main/sessions"
_UNCALLED = {
    "baseUrl": "http://127.0.0.1:9/v1",
    "api": "openai-completions",
    "models": [{"id": "m"}],
}
_CONFIG = {"models": {"providers": {"p": _UNCALLED}}, "agents": {"defaults": {"model": "p/m"}}}

# `storage/postgres/row_table.py` and `catalogue.py` say what these columns and links hold.
_LINK = "('x' || left(encode(sha256(convert_to({}, 'UTF8')), 'hex'), 16))::bit(64)::bigint"
_COPIED = "convert_to(replace(replace({}, '{key}', key), '{id}', id), 'UTF8')"
_UPDATED_AT = "updated_at - n * 1000::bigint"
_ROW = f"""replace(convert_from(data, 'UTF8'), '"updatedAt": ' || updated_at,
'"updatedAt": ' || {_UPDATED_AT})"""
_FILL = f"""
CREATE TEMPORARY TABLE copies AS SELECT *, {_LINK.format("'file ' || id || '.jsonl'")} AS file_link
FROM (SELECT n, 'agent:main:web:u' || lpad(n::text, 8, '0') || ':chat' AS key,
    lpad(to_hex(n), 32, '0')::uuid::text AS id FROM generate_series(1, {{count}}) AS n) AS named;
INSERT INTO sessions (session_key, row_version, has_row) SELECT key, 1, true FROM copies;
INSERT INTO session_rows (session_key, agent_id, version, data, row_group, archived, pinned_at,
    updated_at, searched_id, searched_text, unindexed)
SELECT key, agent_id, 1, {_COPIED.replace("{}", _ROW)}, row_group, archived, pinned_at,
    {_UPDATED_AT}, id, key, true FROM copies, session_rows AS model;
INSERT INTO row_links SELECT link, key, 'main' FROM copies,
LATERAL (VALUES (file_link), ({_LINK.format("'id ' || id")})) AS links (link) ORDER BY 1;
UPDATE row_counts SET total = total + {{count}};
INSERT INTO pieces SELECT n, 0, 0, {_COPIED.replace("{}", "whole")} FROM copies,
(SELECT convert_from(string_agg(data, '' ORDER BY start), 'UTF8') AS whole FROM pieces) AS model;
INSERT INTO transcripts (id, folder, name, kind, name_link, owner, owner_kind)
SELECT n, '{FOLDER}', id || '.jsonl', 'transcript', file_link, key, 'personal' FROM copies;
INSERT INTO transcript_links SELECT file_link, n FROM copies ORDER BY 1;
"""


def with_runtime(url: str, work: Callable[[turnkeeper.Runtime], Awaitable[Any]]) -> Any:
    async def serve(state: str) -> Any:
        models = [ScriptedModel(otherwise=TEXT)]
        async with turnkeeper.open_runtime(state, database=url, models=models) as runtime:
            return await work(runtime)

    with tempfile.TemporaryDirectory() as state:
        return trio.run(serve, state)


async def take_turn(runtime: turnkeeper.Runtime, key: str) -> str:
    await (await (session := runtime.session(key)).send(TEXT)).reply()
    info = await session.info()
    assert info
    return info.row.session_id


def fill(url: str, count: int) -> None:
    with psycopg.connect(url, autocommit=True) as database:
        database.execute("SET search_path = turnkeeper, public; SET work_mem = '256MB'")
        if database.execute("SELECT to_regclass('session_rows')").fetchone() != (None,):
            statement = "SELECT 1 FROM session_rows WHERE session_key = %s"
            if not database.execute(statement, (MODEL_KEY,)).fetchone():
                sys.exit("This would add sessions to a database that is in use.")
            return
        session_id = with_runtime(url, partial(take_turn, key=MODEL_KEY))
        database.execute(_FILL.format(count=count, key=MODEL_KEY, id=session_id).encode())
        database.execute("VACUUM ANALYZE")


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def start_gateway(url: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "turnkeeper", "gateway", f"--port={port}", f"--database={url}"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory() as state:
        own = {"OPENCLAW_STATE_DIR": state, "OPENCLAW_GATEWAY_TOKEN": os.urandom(16).hex()}
        Path(state, "turnkeeper.json").write_text(json.dumps(_CONFIG))
        began = time.monotonic()
        with subprocess.Popen(command, env=own, stderr=subprocess.DEVNULL) as gateway:
            try:
                while gateway.poll() is None:
                    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/readyz"):
                        break
                    time.sleep(0.01)
                else:
                    sys.exit(f"This did not start: {shlex.join(command)}")
                seconds = time.monotonic() - began
                stat = Path(f"/proc/{gateway.pid}/stat").read_text().rpartition(")")[2].split()
                cpu = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
                memory = peak_megabytes(gateway.pid)
                return f"Gateway ready in {seconds:.2f} s ({cpu:.2f} s of CPU), {memory:.0f} MB"
            finally:
                gateway.terminate()


async def do_each_kind_of_work(runtime: turnkeeper.Runtime) -> list[str]:
    total, lines = (await runtime.sessions()).total, []
    keys = [f"agent:main:web:u{n:08}:chat" for n in range(1, min(total, 350_000), 7)]
    unused = iter(keys)

    async def timed(name: str, work: Callable[[], Awaitable[object]], times: int = 5) -> None:
        seconds = []
        for _ in range(times):
            began = time.monotonic()
            await work()
            seconds.append(time.monotonic() - began)
        lines.append(f"{name:<46}{statistics.median(seconds) * 1000:9.1f} ms")

    async def listed(expected: int, **fields: Any) -> None:
        page = await runtime.sessions(Query(**fields))
        assert page.total == expected, (fields, page.total)

    async def read_many() -> None:
        for start in range(0, len(keys), 500):
            await runtime.storage.read_rows(keys[start : start + 500])

    session_id, label = await take_turn(runtime, key := next(unused)), os.urandom(8).hex()
    await runtime.session(key).patch(label=label)
    await timed("A turn in a session that is not cached", lambda: take_turn(runtime, next(unused)))
    await timed("A page of 100, with the total", partial(listed, total))
    await timed("The page in the middle", partial(listed, total, offset=total // 2), 3)
    await timed("By label", partial(listed, 1, label=label))
    await timed("By session id", partial(listed, 1, session_id=session_id))
    await timed("One user's sessions", partial(listed, 1, key_pattern=f"{key[:-4]}*"))
    await timed("The failed ones", partial(listed, 0, state="failed"))
    recent = Query(updated_since=runtime.clock.now_ms() - 60_000)
    await timed("Those of the last minute", partial(runtime.sessions, recent))
    await timed("Words in a key, label or title", partial(listed, 1, search=label), 3)
    await timed("A reset", lambda: runtime.session(next(unused)).reset())
    await timed("Earlier conversations", runtime.session(keys[6]).pasts)
    await timed("An export", partial(runtime.export, key))
    await take_turn(runtime, "web:leaving:chat")
    await timed("An erasure", partial(runtime.erase, "web:leaving:chat"), 1)
    await timed("A clean-up on demand", runtime.cleanup, 1)
    await timed(f"Reading {len(keys):,} rows", read_many, 1)
    await timed("A search, while its index is built", partial(runtime.search, "fox", wait=False), 1)
    await trio.sleep(5)  # For that, and for the maintenance that follows writes.
    peak = peak_megabytes(os.getpid())
    return [*lines, f"With {total:,} sessions, all that took the runtime to {peak:.0f} MB at most"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--sessions", type=int, default=1_000_000)
    options = parser.parse_args()
    fill(options.url, max(options.sessions, 200) - 1)
    print(start_gateway(options.url))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(*pool.submit(with_runtime, options.url, do_each_kind_of_work).result(), sep="\n")


if __name__ == "__main__":
    main()
