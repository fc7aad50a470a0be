"""Carrying out a claimed run. Each step can be repeated, by any scheduler, and happens once."""

import logging
from functools import partial
from itertools import count

import trio
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.errors import (
    InvalidRequestError,
    SessionBusyError,
    TurnkeeperError,
    UnavailableError,
)
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runtime.actor import transcripts
from turnkeeper.runtime.actor.outcomes import failure
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.background.addresses import is_operators, route_for
from turnkeeper.runtime.background.cron.editing import home_key, is_isolated, request_of, run_key
from turnkeeper.runtime.background.cron.failures import retry_at_ms
from turnkeeper.runtime.background.cron.firing import (
    NO_ROUTE,
    finished,
    fresh_row,
    preferences_of,
    submitted,
)
from turnkeeper.runtime.background.cron.jobs import Job, SystemEvent
from turnkeeper.runtime.background.cron.ledger import Firing, Ledger, Record
from turnkeeper.runtime.background.heartbeat import heartbeat_route, wake_request
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5
PATIENCE_SECONDS = 3600
"""How long a session that refuses for now, as with a full queue or disk, is asked again."""

_FORGOTTEN = Outcome("error", "The run started, but how it ended is no longer known.")
_TAKE_UP_AGAIN = (
    "[This scheduled task was interrupted earlier. Finish it now, and do not repeat a tool call "
    "whose result is above.]"
)


async def plan_firing(services: Services, record: Record, run_id: str, on_schedule: bool) -> Firing:
    """Fix where a run of the job will take place, and where its reply will go."""
    job = record.job
    key = run_key(job, services.config)
    previous = await services.storage.read_row(key) or record.preferences
    route = await route_of(services, job)
    return Firing(
        run_id=run_id,
        at_ms=services.clock.now_ms(),
        job=job,
        session_key=key,
        route=route,
        to_operator=route is not None and is_operators(route, services.config),
        preferences=preferences_of(previous) if previous and is_isolated(job) else None,
        on_schedule=on_schedule,
    )


async def route_of(services: Services, job: Job) -> Inbound | None:
    """Where the job's reply would go now."""
    key, delivery = home_key(job, services.config), job.delivery
    if isinstance(job.payload, SystemEvent):
        if job.wake_mode != "now":
            return None
        if delivery is None:
            return await heartbeat_route(services, key)
    if delivery is None or delivery.mode == "none":
        return None
    address = (delivery.channel, delivery.to, delivery.account_id, delivery.thread_id)
    return await route_for(services.storage, services.config, key, *address)


async def carry_out(
    supervisor: Supervisor, ledger: Ledger, job_id: str, queued: trio.Event
) -> None:
    """Finish and log the job's claimed run, if it has one, from whichever step it had reached.

    `queued` is set once the session has accepted the run.
    """
    services = supervisor.services
    deadline: float | None = None
    while (record := await ledger.find(job_id)) and (firing := record.firing):
        try:
            outcome = await _outcome(supervisor, ledger, firing, queued)
        except TurnkeeperError as error:
            if services.stopping:
                return  # The next start carries on.
            deadline = deadline or trio.current_time() + PATIENCE_SECONDS
            if isinstance(error, UnavailableError) and trio.current_time() < deadline:
                await trio.sleep(RETRY_SECONDS)
                continue
            outcome = failure(error)
        row = await services.storage.read_row(firing.session_key)
        finish = partial(
            finished,
            run_id=firing.run_id,
            outcome=outcome,
            session_id=row.session_id if row else None,
            now_ms=services.clock.now_ms(),
            zone=services.clock.zone,
        )
        change = await ledger.change(job_id, finish)
        if change and change.event and change.event.delivery_error:
            logger.warning("Cron job %s was delivered nowhere. %s", job_id, NO_ROUTE)
        return


async def _outcome(
    supervisor: Supervisor, ledger: Ledger, firing: Firing, queued: trio.Event
) -> Outcome:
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
        request = replace(await wake_request(services, key), origin="cron")
    run = await session.submit(request := replace(request, route=firing.route), run_id)
    await ledger.change(job.id, partial(submitted, run_id=run_id))
    queued.set()
    # Each attempt has a fixed id, so after a crash this loop finds those that were made.
    for failures in count(1):
        outcome, next_id = await run.outcome(), f"{run_id}:retry:{failures}"
        is_made = outcome.status == "error" and await services.storage.find_run(key, next_id)
        if not (is_made or await _wait_to_retry(services, ledger, firing, outcome, failures)):
            break
        run = await _retry(session, run, request, next_id)
    return outcome


async def _wait_to_retry(
    services: Services, ledger: Ledger, firing: Firing, outcome: Outcome, failures: int
) -> bool:
    """Wait until the next attempt is due. Returns `False` as soon as there is to be none."""
    while outcome.status == "error" and (record := await ledger.find(firing.job.id)):
        if (at_ms := retry_at_ms(record.job, firing, outcome, failures)) is None:
            break
        if (left_ms := at_ms - services.clock.now_ms()) <= 0:
            return True
        await trio.sleep(min(left_ms / 1000, RETRY_SECONDS))
    return False


async def _retry(session: Session, failed: Run, request: Request, run_id: str) -> Run:
    try:
        return await failed.retry(idempotency_key=run_id)
    except InvalidRequestError:  # Someone has written in the session since.
        again = replace(request, text=f"{_TAKE_UP_AGAIN}\n\n{request.text}")
        return await session.submit(again, run_id)


async def _start_afresh(state: SessionState, firing: Firing) -> None:
    """Give an isolated job's session an empty transcript, unless this run has begun there."""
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
        # A reset would keep the row's unknown fields, in which OpenClaw stores privileges.
        await transcripts.move(state, None, "delete", "deleted")
    if label := row.label:
        holder = await storage.label_holder(agent_id, label)
        row = row if holder in (None, state.key) else replace(row, label=None)
    await transcripts.move(state, row, "reset" if state.row else "create", "deleted")
