"""The session actor: one loop that takes a session's letters in order, and minds its lock."""

import logging
import math
from collections.abc import Callable

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import is_out_of_step, keep_in_step
from turnkeeper.runtime.endings import end_runs
from turnkeeper.runtime.work.turn import start_next_turn

logger = logging.getLogger(__name__)

IDLE_SECONDS = 300
RETRY_SECONDS = 2


async def run_actor(state: SessionState, retire: Callable[[], None]) -> None:
    """Return once idle. `retire` is called with no checkpoint since the mailbox was seen empty."""
    try:
        async with trio.open_nursery() as state.nursery:
            while True:
                await _move_on(state)
                deadline = min(trio.current_time() + _patience(state), _lock_deadline(state))
                if await state.mailbox.wait(deadline):
                    await state.mailbox.deliver()
                elif not (state.queue or state.chore or state.nursery.child_tasks):
                    return retire()
                elif state.turn is None:
                    await _try_again(state)
                if trio.current_time() >= _lock_deadline(state):
                    logger.warning("%s held its write lock for maxHoldMs; releasing it", state.key)
                    await state.release()
    finally:
        with trio.CancelScope(shield=True):
            await state.close_transcript()


def _patience(state: SessionState) -> float:
    if state.queue:
        return RETRY_SECONDS
    return IDLE_SECONDS if state.is_warm or state.chore or state.nursery.child_tasks else 0


def _lock_deadline(state: SessionState) -> float:
    """The watchdog's. The turn goes on, and its next write takes the lock again."""
    locked_at = state.open[1].locked_at if state.open else None
    if locked_at is None:
        return math.inf
    return locked_at + state.services.config.session.write_lock.max_hold_ms / 1000


async def _move_on(state: SessionState) -> None:
    """Start the next turn; or, with nothing to do, let another runtime have the session."""
    ownership = state.ownership
    try:
        while True:
            if is_out_of_step(state):
                await keep_in_step(state)
            if not state.is_owner or state.turn:
                return
            hands_over = state.services.stopping and ownership.has_peers
            if state.queue and not hands_over:
                start_next_turn(state)
                return
            if state.mailbox or (state.chore and not hands_over):
                return
            state.stop_chore()
            await ownership.leave(state.key, with_runs=hands_over)
            if not ownership.is_behind(state.key):
                return
    except TurnkeeperError as error:
        logger.debug("%s waits for storage: %s", state.key, error)


async def _try_again(state: SessionState) -> None:
    """Look at the runs that we only watch, or store the messages that the transcript is owed."""
    try:
        await keep_in_step(state)
        if state.is_owner:
            await end_runs(state, {})
    except TurnkeeperError as error:
        logger.debug("%s waits for storage: %s", state.key, error)
