"""The session actor: one loop that takes a session's steps in order, and starts its turns.

The loop knows none of the steps, so a feature is a module of steps and not a branch here. Between
steps it starts the next turn, minds the write lock's time limit, repeats commits that failed, and
ends once the actor is idle. The actor then retires, or *rests*: it keeps its state, but no task.
"""

import logging
import math
from collections.abc import Callable
from functools import partial

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.actor.ports import TurnPort
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import is_left_to_others, is_out_of_step, sync_with_storage
from turnkeeper.runtime.work.turn import take_turn

logger = logging.getLogger(__name__)

IDLE_SECONDS = 300
IDLE_SECONDS_WITH_ATTACHMENTS = 1
"""Pictures cost more to keep in memory than to read again."""
RETRY_SECONDS = 2
REST_AFTER_SECONDS = 2
"""A quicker conversation keeps its task, which saves starting one for each turn."""


async def run_actor(state: SessionState, retire: Callable[[], None], *, has_crashed: bool) -> bool:
    """Return once idle, with whether the actor is to rest. If it is not, it has called `retire`,
    with no checkpoint since the mailbox was seen empty.

    An actor that has read its transcript rests, to save reading it again. One that has crashed
    keeps its task for `IDLE_SECONDS`, and so the count of its crashes. Any other leaves at once.
    """
    stays, rests, may_sleep_on = has_crashed, False, partial(_may_sleep_on, state)
    try:
        async with trio.open_nursery() as state.nursery:
            while True:
                await _move_on(state)
                stays |= bool(state.queue.turn or state.writer.opened_for)
                now, lock_deadline = trio.current_time(), _lock_deadline(state)
                patience = _patience(state, stays)
                may_rest = patience == IDLE_SECONDS and not (state.queue or has_crashed)
                deadline = min(now + (REST_AFTER_SECONDS if may_rest else patience), lock_deadline)
                if now >= lock_deadline:
                    logger.warning("%s held its write lock for maxHoldMs; releasing it", state.key)
                    await state.writer.release()
                elif await state.mailbox.wait(deadline, may_sleep_on):
                    await state.mailbox.deliver()
                elif not (state.queue or state.nursery.child_tasks):
                    if may_rest and state.expects_more and state.writer.opened_for is not None:
                        await state.writer.release()
                        rests = True
                    else:
                        retire()
                    break
                elif _waits_for_storage(state):
                    await _try_again(state)
    finally:
        if not rests:
            with trio.CancelScope(shield=True):
                await state.close_transcript()
    return rests


def _patience(state: SessionState, stays: bool) -> float:
    """How many seconds to wait for mail, before retiring or trying storage again."""
    if state.queue:
        return RETRY_SECONDS if _waits_for_storage(state) else IDLE_SECONDS
    if state.writer.holds_attachments:
        return IDLE_SECONDS_WITH_ATTACHMENTS
    return IDLE_SECONDS if (stays and state.expects_more) or state.nursery.child_tasks else 0


def _may_sleep_on(state: SessionState, deadline: float) -> bool:
    """Whether a turn is simply going on, so that the loop has nothing to do before `deadline`."""
    queue = state.queue
    if not queue.turn or queue.is_ending or is_out_of_step(state):
        return False
    return deadline <= _lock_deadline(state)


def _waits_for_storage(state: SessionState) -> bool:
    """Whether there are runs that no turn will move on: they are watched, ending or left over."""
    queue = state.queue
    return queue.is_ending if queue.turn else bool(queue)


def _lock_deadline(state: SessionState) -> float:
    """When the lock must be released. The turn goes on, and its next write takes the lock again."""
    if (locked_at := state.writer.locked_at) is None:
        return math.inf
    return locked_at + state.services.config.session.write_lock.max_hold_ms / 1000


async def _move_on(state: SessionState) -> None:
    """Start the next turn; or, with nothing to do, let another runtime have the session."""
    ownership, queue = state.ownership, state.queue
    try:
        while True:
            if is_out_of_step(state):
                await sync_with_storage(state)
            if not state.is_owner or queue.turn or queue.is_ending:
                return
            is_leaving = state.services.stopping and ownership.has_peers
            hands_over = is_leaving or is_left_to_others(state)
            if queue and not hands_over:
                if turn := queue.next_turn():
                    state.nursery.start_soon(take_turn, TurnPort(state, turn))
                return
            if state.mailbox or (state.compaction and not hands_over):
                return
            state.stop_compaction()
            await ownership.leave(state.key, with_runs=hands_over)
            if not ownership.is_behind(state.key):
                return
    except TurnkeeperError as error:
        logger.debug("%s waits for storage: %s", state.key, error)


async def _try_again(state: SessionState) -> None:
    try:
        await sync_with_storage(state)
        if state.is_owner:
            await state.queue.settle()
    except TurnkeeperError as error:
        logger.debug("%s waits for storage: %s", state.key, error)
