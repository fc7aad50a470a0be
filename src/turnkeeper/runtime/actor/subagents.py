"""What a turn asks of its parent's and its children's actors. See `runs.subagents`."""

from functools import partial

from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.record import Request
from turnkeeper.runs.work import Message
from turnkeeper.runtime.actor import intake
from turnkeeper.runtime.actor.children import ActiveTurn
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import order_abort
from turnkeeper.runtime.services.run_feed import RunFeed


class Relatives:
    """The part of a turn's port that reaches other sessions. Any call may be repeated."""

    def __init__(self, state: SessionState, turn: ActiveTurn) -> None:
        self._state, self._turn = state, turn

    async def start_child(self, key: str, request: Request, run_id: str) -> LiveRun:
        """Raises `InvalidRequestError` if its agent is gone."""
        return await self._state.ask_another(key, partial(_start, request=request, run_id=run_id))

    async def stop_child(self, key: str, run_id: str) -> RunFeed | None:
        return await self._state.ask_another(key, partial(_stop, run_id=run_id))

    async def find_parent(self) -> RunFeed | None:
        """The run whose call this turn answers, unless it has ended."""
        parent = self._turn.leader.request.parents[-1]
        find = partial(_find_active, run_id=parent.run_id)
        return await self._state.ask_another(parent.session_key, find)

    def abort_own_run(self) -> None:
        """Dismiss the turn at once, so that no tool of it begins, and have its run aborted."""
        state, turn = self._state, self._turn

        async def step() -> None:
            if state.queue.turn is turn:
                await state.abort(turn.leader.id)

        if not turn.dismissed:
            turn.dismiss()
            state.mailbox.wake(step)


async def _start(state: SessionState, request: Request, run_id: str) -> LiveRun:
    """In the child's actor: accept the task, or find the run that has it already."""
    parent, record = request.parents[-1], state.new_record(Message(), request, run_id)
    if known := await intake.find_repeat(state, record):
        return known
    _ = state.agent  # This raises if the agent has been deleted.
    await state.storage.children.link(parent.session_key, state.key)
    # An erasure ends the parent's run and then reads the links. So either it finds this link, or
    # that run has ended by now.
    caller = await state.storage.find_run(parent.session_key, parent.run_id)
    if caller is None or caller.outcome:
        raise InvalidRequestError("The run that asked for it has ended.")
    if state.row is None:
        # A child sends to no chat, so no send policy is meant for it.
        row = replace(state.row_or_new(), spawned_by=parent.session_key, send_policy="allow")
        await state.save(row, "create")
    return (await intake.accept(state, record))[0]


async def _stop(state: SessionState, run_id: str) -> LiveRun | None:
    """In the child's actor: abort its run, or have its owner do so. `None` if it never began."""
    if run := await _find_active(state, run_id):
        await (state.abort(run_id) if state.is_owner else order_abort(state, run_id))
        return run
    record = await state.storage.find_run(state.key, run_id)
    return LiveRun(record) if record and record.outcome else None


async def _find_active(state: SessionState, run_id: str) -> LiveRun | None:
    """A run of this session, unless it has ended."""
    run = state.queue.find(run_id)
    return None if run is None or run.outcome else run
