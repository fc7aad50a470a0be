"""The methods of cron and of heartbeats."""

from collections.abc import Iterator
from contextlib import contextmanager

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.cron import OfJob, RunNow, Update
from turnkeeper.protocol.params.system import SystemEvent, Wake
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


@contextmanager
def _params_of(method: str) -> Iterator[None]:
    """Clients know the scheduler's refusals by this beginning."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"invalid {method} params: {error}") from None


async def cron_add(call: Call, params: NewJob) -> Job:
    with _params_of("cron.add"):
        return await call.runtime.cron.add(params)


async def cron_update(call: Call, params: Update) -> Job:
    with _params_of("cron.update"):
        return await call.runtime.cron.update(params.job, params.patch)


async def cron_remove(call: Call, params: OfJob) -> Removal:
    with _params_of("cron.remove"):
        return await call.runtime.cron.remove(params.job)


async def cron_get(call: Call, params: OfJob) -> Job:
    with _params_of("cron.get"):
        return await call.runtime.cron.get(params.job)


async def cron_run(call: Call, params: RunNow) -> Launch:
    with _params_of("cron.run"):
        return await call.runtime.cron.run(params.job, params.mode)


async def cron_list(call: Call, params: JobQuery) -> JobPage:
    return await call.runtime.cron.list(params)


async def cron_runs(call: Call, params: RunQuery) -> RunPage:
    return await call.runtime.cron.runs(params)


async def cron_status(call: Call, params: Params) -> CronStatus:
    return await call.runtime.cron.status()


async def wake(call: Call, params: Wake) -> Json:
    session = call.session(params.session_key or "main", params.agent_id)
    await call.runtime.wake(params.text, now=params.mode == "now", key=session.key)
    return {"ok": True}


async def system_event(call: Call, params: SystemEvent) -> Json:
    return await wake(call, Wake(params.text, "next-heartbeat"))


async def last_heartbeat(call: Call, params: Params) -> Json | None:
    if (outcome := call.hub.relay.last_heartbeat) is None:
        return None
    status = {"reply": "sent", "silence": "ok-token"}.get(outcome.status, "failed")
    duration_ms = outcome.ended_at - (outcome.started_at or outcome.ended_at)
    return {"ts": outcome.ended_at, "status": status, "durationMs": duration_ms}
