"""Wrote the stores in this folder. It runs only with the Turnkeeper of commit d959cb1.

    python write.py          writes files.tar.gz
    python write.py URL      fills that empty database, and writes postgres.sql with pg_dump

The runtime is killed in the middle of its work, so nothing is tidied for the next start.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import trio

import turnkeeper
from turnkeeper.cron import AgentTurn, Every, NewJob
from turnkeeper.storage import tokens
from turnkeeper.testing import FakeClock, ScriptedModel, call

HERE, STATE = Path(__file__).parent, Path("/tmp/turnkeeper-version-1")
CONFIG = {
    "agents": {"defaults": {"compaction": {"keepRecentTokens": 100}}},
    "session": {"dmScope": "per-channel-peer"},
}


async def charge() -> str:
    """Charge the card."""
    await trio.sleep_forever()


async def hang(request):
    await trio.sleep_forever()


async def live(url):
    async def say(session, text, **options):
        await (await session.send(text, **options)).reply()

    model = ScriptedModel()
    options = {"models": [model], "tools": [charge], "clock": FakeClock(seed=1), "config": CONFIG}
    async with turnkeeper.open_runtime(STATE, database=url, **options) as runtime:
        session, routed = runtime.session, runtime.route(turnkeeper.Inbound("sms", "5550100"))
        await say(session("done"), "before the reset", idempotency_key="early")
        await say(session("done"), "/new", idempotency_key="command")
        await say(session("done"), "answered 字", idempotency_key="answered")
        await say(routed, "undelivered", metadata={"ticket": 7})
        await runtime.storage.notes("agent:main:done", None).append("2027-01-02", "a note")
        for number in range(6):
            await say(session("long"), f"fact {number} " + "word " * 200)
        hourly = NewJob(name="report", schedule=Every(3_600_000), payload=AgentTurn("report"))
        await runtime.cron.run((await runtime.cron.add(hourly, "report")).id)
        token = tokens.Token("ann", "agent:main:web:ann:*", turnkeeper.Sender("ann"), 0, None)
        tokens.secrets.token_urlsafe = lambda size: "not-a-real-secret"
        await runtime.storage.transact(lambda sql: tokens.add(sql, token))
        await trio.sleep(2)

        model.script.append(call("charge"))
        model.otherwise = hang
        await session("tool").send("pay", idempotency_key="in-a-tool")
        await trio.sleep(0.5)
        await session("busy").send("running", idempotency_key="running")
        await trio.sleep(0.5)
        await (await session("busy").send("aborted", idempotency_key="aborted")).abort()
        await session("busy").send("queued", idempotency_key="queued")
        await runtime.route(turnkeeper.Inbound("slack", "U1", account="b")).send("routed")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session("long").compact, "the facts")
            await trio.sleep(1.5)
            await session("done").patch(label="patched last")
            for run in await runtime.storage.unfinished_runs():
                print(run.session_key, run.kind, run.run_id, run.outcome, flush=True)
            os._exit(0)


def main(url=None):
    shutil.rmtree(STATE, ignore_errors=True)
    (process := multiprocessing.Process(target=trio.run, args=(live, url))).start()
    process.join()
    if url:
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
        noise = ("--", "SET ", "\\", "SELECT pg_catalog.set_config")
        lines = [line for line in dump.splitlines() if line and not line.startswith(noise)]
        (HERE / "postgres.sql").write_text("\n".join([*lines, ""]))
    else:
        with tarfile.open(HERE / "files.tar.gz", "w:gz") as archive:
            archive.add(STATE, "state")
    shutil.rmtree(STATE, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
