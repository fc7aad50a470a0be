"""`cron.sessionRetention`: removing the sessions of isolated runs once they are old."""

import logging
import math
from functools import partial

import trio
from msgspec.structs import replace

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.actor import lifecycle
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.background.cron.firing import preferences_of
from turnkeeper.runtime.background.cron.ledger import Change, Ledger
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Storage

logger = logging.getLogger(__name__)

SHORTEST_PAUSE_SECONDS = 300
LONGEST_PAUSE_SECONDS = 3600
REMOVED_JOBS_LOG_MS = 30 * 24 * 3600 * 1000


async def retain(supervisor: Supervisor, ledger: Ledger) -> None:
    """Remove expired sessions until cancelled. A sweep reads every job's row, so it is rare."""
    pause_seconds = 0.0
    while True:
        await trio.sleep(min(max(pause_seconds, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))
        try:
            pause_seconds = await _sweep(supervisor, ledger)
        except TurnkeeperError as error:
            logger.warning("cron.sessionRetention waits for the next sweep: %s", error)
        except Exception:  # An error that left this task would stop the runtime.
            logger.exception("Could not apply cron.sessionRetention")


async def _sweep(supervisor: Supervisor, ledger: Ledger) -> float:
    """Returns the seconds until the next session expires."""
    services = supervisor.services
    retention = services.config.cron.session_retention
    now_ms = services.storage.steady_clock.earliest_ms()
    soonest: float = retention
    try:
        await services.storage.cron.forget_removed_jobs(now_ms - REMOVED_JOBS_LOG_MS)
    except TurnkeeperError as error:
        logger.warning("The run logs of removed jobs are kept for now: %s", error)
    if retention == math.inf:
        return soonest
    storage = services.storage
    for key in await _job_keys(storage):
        row = await storage.read_row(key)
        if (left := _seconds_left(row, retention, now_ms) if row else math.inf) > 0:
            soonest = min(soonest, left)
            continue
        try:
            await supervisor.ask(key, partial(_remove, ledger=ledger))
        except TurnkeeperError as error:
            message = "%s is past cron.sessionRetention, but stays: %s"
            logger.warning(message, key, error, extra={"session_key": key})
    return soonest


async def _job_keys(storage: Storage) -> list[str]:
    return [
        key
        for agent_id in await storage.row_counts()
        for key in await storage.keys_matching(agent_id, f"agent:{agent_id}:cron:*")
    ]


async def _remove(state: SessionState, ledger: Ledger) -> None:
    row, retention = state.row, state.services.config.cron.session_retention
    if not row or state.queue or _seconds_left(row, retention, state.clock.now_ms()) > 0:
        return
    if await state.storage.waits.open(state.key):
        return
    # A weekly job would otherwise lose its user's choice of model between every two runs.
    preferences, job_id = preferences_of(row), keys.name_of(state.key).removeprefix("cron:")
    await ledger.change(job_id, lambda record: Change(replace(record, preferences=preferences)))
    await lifecycle.delete(state, keep_transcript=False, check=None)


def _seconds_left(row: Row, retention: float, now_ms: int) -> float:
    if row.pinned_at is not None or row.archived_at is not None or row.updated_at is None:
        return math.inf
    return retention - (now_ms - row.updated_at) / 1000
