"""Jobs to test with, and a runtime to run them in."""

from contextlib import asynccontextmanager

from turnkeeper.runtime.background.cron.jobs import AgentTurn, NewJob
from turnkeeper.runtime.background.cron.schedule import Every

ISOLATED = "agent:main:cron:job"


@asynccontextmanager
async def scheduling(world, config=None, **options):
    async with world.open(config, **options) as runtime:
        yield runtime, runtime.cron


async def add(cron, job_id="job", **fields):
    fields = {"name": job_id, "schedule": Every(60_000), "payload": AgentTurn("report"), **fields}
    return await cron.add(NewJob(**fields), job_id)


async def logged(cron):
    """Oldest first."""
    return (await cron.runs()).entries[::-1]
