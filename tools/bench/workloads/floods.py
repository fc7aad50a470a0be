"""What one end user, or a crowd of cron jobs, costs everyone else."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from tools.bench import flooder
from tools.bench.client import Client
from tools.bench.load import percentile_ms
from tools.bench.script import Script, expect
from tools.bench.state import Past
from tools.bench.trial import Trial, python_module
from tools.bench.workloads.neighbours import Span, turns_beside

ADDRESS_SPACE_KB = 1024 * 1024


async def flood(trial: Trial) -> None:
    """Others' added delay, in 1 GB, while one token floods in each way or 5,000 jobs fall due."""
    limited = ["/bin/sh", "-c", f'ulimit -v {ADDRESS_SPACE_KB} && exec "$@"', "sh", *trial.command]
    beside = partial(
        turns_beside, trial, [Past(flooder.LONG, trial.size(5000), 50)], command=limited
    )
    usual = percentile_ms(await beside(lambda _: asyncio.sleep(trial.bench.seconds)), 99)
    trial.record("A bystander's turn in calm, p99", usual, "ms")
    jobs = {f"a flood of {name}": partial(_flood, trial, name) for name in flooder.FLOODS}
    jobs[f"{trial.size(5000):,} due jobs"] = partial(_due_at_once, trial.size(5000))
    for name, job in jobs.items():
        trial.record(f"Added by {name}, p99", percentile_ms(await beside(job), 99) - usual, "ms")
        trial.record(f"Peak memory under {name}", _peak_mb(trial.gateway_pid), "MB")


async def _flood(trial: Trial, name: str, client: Client) -> list[Span]:
    made = await client.call("tokens.create", sessions=flooder.PATTERN, sender={"id": "eve"})
    for number in range(8 if name == "reads" else 0):
        sent = {"sessionKey": flooder.ALBUM, "idempotencyKey": f"photo{number}"}
        await client.call(
            "chat.send", **sent, message="Look", respond=False, attachments=[flooder.photo()]
        )
        await client.call("agent.wait", sessionKey=flooder.ALBUM, runId=f"photo{number}")
    seconds = 3 * trial.bench.seconds
    arguments = (str(trial.port), made["secret"], name, str(seconds))
    served, _ = map(int, (await trial.run(*python_module("flooder"), *arguments)).split())
    expect(f"Some of the {name} were served", served > 0, True)
    return [(time.monotonic() - seconds - 0.1, time.monotonic())]  # Without the flooder's start.


async def _due_at_once(count: int, client: Client) -> list[Span]:
    lead_seconds = 2 + count / 200
    began, due = time.monotonic() + lead_seconds, time.time() + lead_seconds
    schedule = {"kind": "at", "at": datetime.fromtimestamp(due, UTC).isoformat()}

    async def add(number: int) -> None:
        payload = {"kind": "agentTurn", "message": Script(f"job.{number}").message}
        job = {"name": f"job {number}", "sessionTarget": "isolated", "delivery": {"mode": "none"}}
        await client.call("cron.add", **job, schedule=schedule, payload=payload)

    for first in range(0, count, 100):
        await asyncio.gather(*map(add, range(first, min(first + 100, count))))
    expect("The jobs were added before they were due", time.monotonic() < began, True)
    while (await client.call("cron.runs", limit=1))["total"] < count:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    expect(
        "The jobs that ran well",
        (await client.call("cron.runs", limit=1, status="ok"))["total"],
        count,
    )
    return [(began, time.monotonic())]


def _peak_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000
