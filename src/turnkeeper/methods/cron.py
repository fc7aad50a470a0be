"""The handlers of `cron.*`."""

from collections.abc import Iterator
from contextlib import contextmanager

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.cron import OfJob, RunNow, Update
from turnkeeper.runtime.background.cron.jobs import Job, NewJob
from turnkeeper.runtime.background.cron.reports import (
    CronStatus,
    JobPage,
    JobQuery,
    Launch,
    Removal,
    RunPage,
    RunQuery,
)


async def cron_add(call: Call, params: NewJob) -> Job:
    """Add a job. Gives the job."""
    with _params_of("cron.add"):
        return await call.runtime.cron.add(params)


async def cron_update(call: Call, params: Update) -> Job:
    """Change a job. Gives the job."""
    with _params_of("cron.update"):
        return await call.runtime.cron.update(params.job, params.patch)


async def cron_remove(call: Call, params: OfJob) -> Removal:
    """Remove a job. Gives `{removed}`."""
    with _params_of("cron.remove"):
        return await call.runtime.cron.remove(params.job)


async def cron_get(call: Call, params: OfJob) -> Job:
    """Gives the job."""
    with _params_of("cron.get"):
        return await call.runtime.cron.get(params.job)


async def cron_run(call: Call, params: RunNow) -> Launch:
    """Run a job now. Gives `{enqueued, runId}`, or `{ran: false, reason}`."""
    with _params_of("cron.run"):
        return await call.runtime.cron.run(params.job, params.mode)


async def cron_list(call: Call, params: JobQuery) -> JobPage:
    """Gives `{jobs, total, hasMore, nextOffset}`."""
    return await call.runtime.cron.list(params)


async def cron_runs(call: Call, params: RunQuery) -> RunPage:
    """Gives `{entries, total, hasMore, nextOffset}`."""
    return await call.runtime.cron.runs(params)


async def cron_status(call: Call, params: Params) -> CronStatus:
    """Gives `{enabled, jobs, nextWakeAtMs}`."""
    return await call.runtime.cron.status()


@contextmanager
def _params_of(method: str) -> Iterator[None]:
    """Start the scheduler's refusals with the words that OpenClaw's clients match."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"invalid {method} params: {error}") from None
