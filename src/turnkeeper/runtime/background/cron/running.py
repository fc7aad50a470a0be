"""Carrying out a claimed run. Each step can be repeated, by any scheduler, and happens once."""

from functools import partial

import trio
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.errors import SessionBusyError, TurnkeeperError, UnavailableError
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.actor import transcripts
from turnkeeper.runtime.actor.outcomes import failure
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.background.cron.editing import home_key, is_isolated, request_of, run_key
from turnkeeper.runtime.background.cron.firing import finished, fresh_row, preferences_of, submitted
from turnkeeper.runtime.background.cron.jobs import Job, SystemEvent
from turnkeeper.runtime.background.cron.ledger import Firing, Ledger, Record
from turnkeeper.runtime.background.heartbeat import heartbeat_route, route_to, wake_request
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row

RETRY_SECONDS = 5
PATIENCE_SECONDS = 3600
"""With a session that refuses for now, as when its queue or the disk is full."""

_FORGOTTEN = Outcome("error", "The run started, but how it ended is no longer known.")


def plan_firing(services: Services, record: Record, run_id: str, on_schedule: bool) -> Firing:
    job = record.job
    key = run_key(job, services.config)
    previous = services.storage.row(key) or record.preferences
    return Firing(
        run_id=run_id,
        at_ms=services.clock.now_ms(),
        job=job,
        session_key=key,
        route=route_of(services, job),
        preferences=preferences_of(previous) if previous and is_isolated(job) else None,
        on_schedule=on_schedule,
    )


def route_of(services: Services, job: Job) -> Inbound | None:
    """Where the job's reply would go now."""
    key, delivery = home_key(job, services.config), job.delivery
    if isinstance(job.payload, SystemEvent):
        if job.wake_mode != "now":
            return None
        if delivery is None:
            return heartbeat_route(services, key)
    if delivery is None or delivery.mode == "none":
        return None
    row = services.storage.row(key)
    return route_to(row, delivery.channel, delivery.to, delivery.account_id, delivery.thread_id)


async def carry_out(supervisor: Supervisor, ledger: Ledger, job_id: str) -> None:
    """Take the job's claimed run, if it has one, from wherever it got to into the log."""
    services = supervisor.services
    deadline = trio.current_time() + PATIENCE_SECONDS
    while (record := await ledger.find(job_id)) and (firing := record.firing):
        try:
            outcome = await _outcome(supervisor, ledger, firing)
        except TurnkeeperError as error:
            if services.stopping:
                return  # The next start carries on.
            if isinstance(error, UnavailableError) and trio.current_time() < deadline:
                await trio.sleep(RETRY_SECONDS)
                continue
            outcome = failure(error)
        row = services.storage.row(firing.session_key)
        finish = partial(
            finished,
            run_id=firing.run_id,
            outcome=outcome,
            session_id=row.session_id if row else None,
            now_ms=services.clock.now_ms(),
        )
        await ledger.change(job_id, finish)
        return


async def _outcome(supervisor: Supervisor, ledger: Ledger, firing: Firing) -> Outcome:
    job, key, run_id = firing.job, firing.session_key, firing.run_id
    services, session = supervisor.services, Session(supervisor, key)
    if firing.submitted and not await services.storage.find_run(key, run_id):
        return _FORGOTTEN
    if is_isolated(job):
        await supervisor.ask(key, partial(_start_afresh, firing=firing))
    request = request_of(job.payload)
    if isinstance(job.payload, SystemEvent) and job.wake_mode == "now":
        if not firing.submitted:
            await session.submit(request, f"{run_id}:event")
        request = replace(wake_request(services, key), origin="cron")
    run = await session.submit(replace(request, route=firing.route), run_id)
    await ledger.change(job.id, partial(submitted, run_id=run_id))
    return await run.outcome()


async def _start_afresh(state: SessionState, firing: Firing) -> None:
    storage, agent_id = state.storage, state.agent.id
    if await storage.find_run(state.key, firing.run_id):
        return
    if not state.is_owner:  # The owner may be starting this very run, which must not be aborted.
        raise SessionBusyError("The session is busy: another gateway is at work on it.", None)
    # An attempt that crashed may have left a file, so each has an id of its own.
    row = fresh_row(firing.preferences, state.clock.new_id(), state.clock.now_ms())
    await transcripts.clear(state)
    fields = jsontext.decode(storage.row_json(state.key) or b"{}", jsontext.RAW_OBJECT)
    if fields.keys() - Row.__struct_encode_fields__:
        # A move keeps the fields that we do not know, and OpenClaw's privileges are among them.
        await transcripts.move(state, None, "delete", "deleted")
    if label := row.label:
        holder = storage.label_owner(agent_id, label) or storage.table(agent_id).labels.get(label)
        row = row if holder in (None, state.key) else replace(row, label=None)
    await transcripts.move(state, row, "reset" if state.row else "create", "deleted")
