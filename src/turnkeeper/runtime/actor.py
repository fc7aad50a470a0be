"""The session actor: one loop that takes a session's letters in order, and minds its lock."""

import logging
import math
from collections.abc import Callable

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.endings import end_runs
from turnkeeper.runtime.state import SessionState
from turnkeeper.runtime.turns import start_next_turn
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

IDLE_SECONDS = 300
OWED_RETRY_SECONDS = 5


async def run_actor(state: SessionState, retire: Callable[[], None]) -> None:
    """Return once idle. `retire` is called with no checkpoint since the mailbox was seen empty."""
    try:
        async with open_services() as state.nursery:
            while True:
                start_next_turn(state)
                patience = OWED_RETRY_SECONDS if state.queue else IDLE_SECONDS
                deadline = min(trio.current_time() + patience, _lock_deadline(state))
                if await state.mailbox.wait(deadline):
                    await state.mailbox.deliver()
                elif not (state.queue or state.chore or state.nursery.child_tasks):
                    return retire()
                elif state.turn is None:
                    await _store_what_is_owed(state)
                if trio.current_time() >= _lock_deadline(state):
                    logger.warning("%s held its write lock for maxHoldMs; releasing it", state.key)
                    await state.release()
    finally:
        with trio.CancelScope(shield=True):
            await state.close_transcript()


def _lock_deadline(state: SessionState) -> float:
    """The watchdog's. The turn goes on, and its next write takes the lock again."""
    locked_at = state.open[1].locked_at if state.open else None
    if locked_at is None:
        return math.inf
    return locked_at + state.services.config.session.write_lock.max_hold_ms / 1000


async def _store_what_is_owed(state: SessionState) -> None:
    try:
        await end_runs(state, {})
    except TurnkeeperError as error:
        logger.debug("Messages of %s still wait to be stored: %s", state.key, error)
