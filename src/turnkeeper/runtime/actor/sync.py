"""Keeping an actor in step with what others do: an editor of the store, or another runtime.

Where runtimes share a storage, any of them may accept a run, but only the session's owner works on
it. An actor that is not the owner holds the session's runs only to watch them. To abort them it
queues an `AbortOrder`, which the owner obeys.
"""

import logging
from functools import partial

from msgspec.structs import replace

from turnkeeper.errors import SessionBusyError, TurnkeeperError
from turnkeeper.runs import recovery
from turnkeeper.runs.machine import Placement
from turnkeeper.runs.queue_policy import next_step, parking_deadline, waiting_of
from turnkeeper.runs.record import RunRecord
from turnkeeper.runs.work import AbortOrder
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.storage.ownership import OwnershipUpdate

logger = logging.getLogger(__name__)

LEFT_ALONE = (
    "are left for the program that accepted them, as this runtime has none of its tools, "
    "instructions or models. Start that program, or load it with --app."
)


async def sync_with_storage(state: SessionState) -> None:
    """This comes before every caller's step, and whenever storage says that the actor is behind."""
    services = state.services
    if not (services.has_code and state.agent_id in services.config.agents):
        state.ownership.decline(
            state.key, is_left_to_others(state) and not state.queue.abort_orders
        )
    update = await state.ownership.enter(state.key)
    if update:
        try:
            await _take_in(state, update)
        except BaseException:
            # So that all of it is told again, and a stopping runtime saves no run of a stale queue.
            state.ownership.forget(state.key)
            raise
    if not state.is_owner:
        return
    queue = state.queue
    if _row_has_left(state):
        if not (update and update.claimed):  # It was edited by hand, under its runs.
            await state.abort()
            await settle_if_possible(state)
        await state.close_transcript()
        queue.doubt_messages()
    if queue:
        await queue.obey_abort_orders()
        state.stop_models_if_paused()
        if update and (active := queue.active):
            await interrupt_if_asked(state, active[-1])


def is_left_to_others(state: SessionState) -> bool:
    """Whether this runtime lacks the code or the agent that the session's runs need."""
    config = state.services.config
    if state.agent_id not in config.agents and (active := state.queue.active):
        waited_ms = state.storage.steady_clock.earliest_ms() - active[0].record.accepted_at
        if recovery.is_for_another_node(state.key, waited_ms, config):
            return True
    return state.queue.is_for_a_program


def is_out_of_step(state: SessionState) -> bool:
    return state.ownership.is_behind(state.key) or (
        state.is_owner and bool(state.queue.abort_orders)
    )


async def settle_if_possible(state: SessionState) -> None:
    """Store the queue's leftovers, unless the transcript or storage is out of reach for now."""
    try:
        await state.queue.settle()
    except TurnkeeperError:
        if state.queue.is_ending:
            raise


async def interrupt_if_asked(state: SessionState, run: LiveRun) -> None:
    """In `interrupt` mode, a person's new message aborts the people's messages before it."""
    turn = state.queue.turn
    if not turn or run in turn.runs:
        return
    settings = state.queue_settings(run.request)
    if next_step(settings, waiting_of(turn.leader.record), [waiting_of(run.record)]).interrupt:
        earlier = [other for other in state.queue.active if other is not run]
        await state.queue.abort([r for r in earlier if waiting_of(r.record).batch_key is not None])


async def order_abort(
    state: SessionState, run_id: str | None = None, command: RunRecord | None = None
) -> LiveRun:
    """Have the owner abort one run, or all. `command` is the `/stop` that asked for it."""
    work = AbortOrder(run_id)
    order = await state.queue.accept(
        replace(command, work=work) if command else state.new_record(work)
    )
    return LiveRun(order) if isinstance(order, RunRecord) else order


async def become_owner(state: SessionState, *, aborting: bool) -> None:
    """Wait, within the current step, for the owner to have nothing left to do."""

    async def attempt() -> None:
        await sync_with_storage(state)
        if state.is_owner:
            return
        if aborting and not state.queue.abort_orders:
            await order_abort(state)
        raise SessionBusyError("The session is busy: another gateway is at work on it.", None)

    if not state.is_owner:
        await state.when_unlocked(attempt)


def quarantine_suspects(state: SessionState) -> None:
    suspects = [run for run in state.queue if recovery.is_crash_suspect(run.record)]
    state.services.quarantine.add(suspects)


async def _take_in(state: SessionState, update: OwnershipUpdate) -> None:
    queue = state.queue
    was_owner_all_along = state.is_owner and not update.claimed
    if not was_owner_all_along:
        queue.interrupt()
    if update.runs is not None:
        placement = Placement.PENDING if was_owner_all_along else Placement.UNKNOWN
        await queue.replace_runs(update.runs, placement)
    if not state.is_owner:
        _show_parked_elsewhere(state)
    if update.claimed and queue.is_for_a_program:
        logger.warning("The runs of %s %s", state.key, LEFT_ALONE)
    elif update.claimed and is_left_to_others(state):
        logger.warning("The runs of %s are left for a node that has its agent.", state.key)
    elif update.inherited:
        await queue.count_crash()
        quarantine_suspects(state)


def _show_parked_elsewhere(state: SessionState) -> None:
    """This runtime may have begun to watch only after the owner had told of the parking."""
    for run in state.queue.active[:1]:
        if (outage := run.record.parked_by) and state.agent_id in state.services.config.agents:
            until_ms = parking_deadline(run.record, state.agent.outage_seconds) or 0
            run.show_parked(RunParked(state.key, run.id, outage.kind, outage.reason, until_ms))


def _row_has_left(state: SessionState) -> bool:
    """Whether the row is gone, or names another transcript than the open one."""
    row, opened_for = state.row, state.writer.opened_for
    if opened_for is None:
        return row is None and any(not isinstance(run.work, AbortOrder) for run in state.queue)
    if row and (row.session_id, row.session_file) == (
        opened_for.session_id,
        opened_for.session_file,
    ):
        return False
    place = partial(state.storage.located, state.key)
    return row is None or place(row).session_file != place(opened_for).session_file
