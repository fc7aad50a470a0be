"""A turn's wait through an outage of its models.

When every model of the chain has failed, one of three things happens:

- A model is out. The run is parked until one is back, or until its time is up.
- None is out now, but one was down or had only just come back when it was asked. It is asked again.
- The failure is the request's own, or the configuration's. The run fails.

A parked run holds no slot, no lock and no open file. Every attempt carries on from what is stored.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import TypeVar

import trio

from turnkeeper.errors import RunFailedError, TurnkeeperError
from turnkeeper.models.fallback import ChainError
from turnkeeper.models.health import may_be_outage
from turnkeeper.models.model import Model
from turnkeeper.runs.queue_policy import parking_deadline
from turnkeeper.runs.record import Outage
from turnkeeper.runtime.actor.ports import TurnPort

T = TypeVar("T")

LONGEST_REST_SECONDS = 60


async def outlast_outages(
    port: TurnPort, models: Sequence[Model], attempt: Callable[[], Awaitable[T]]
) -> T:
    """Return what `attempt` returns, and park the run whenever it fails for an outage.

    `attempt` must carry on from what is stored. The time between attempts does not count
    towards the turn's time limit, unless the caller set that.
    """
    session, outages = port.session, port.session.services.outages
    failed_before: set[str] = set()
    for round_number in count():
        asked_at = trio.current_time()
        try:
            return await attempt()
        except TurnkeeperError as error:
            if not (failed := _chain_error_behind(error)):
                raise
            port.turn.between_calls.set()
            until_ms = parking_deadline(port.run.record, session.agent.outage_seconds) or 0
            outage, was_down = None, False
            if session.clock.now_ms() < until_ms:
                outage = await outages.explain(failed)
                was_down = outages.was_down(failed, asked_at, failed_before)
                failed_before |= {ref for ref, e in failed.failures.items() if may_be_outage(e)}
            if not (outage or was_down or await outages.has_just_ended(failed)):
                raise
        # A request that fails whenever it is sent must not keep everyone else paused or slowed.
        rest_seconds = min(2.0 ** min(round_number, 10) - 1, LONGEST_REST_SECONDS)
        time_left = port.scope.deadline - trio.current_time()
        if is_agents_limit := port.run.request.timeout_seconds is None:
            port.scope.deadline = math.inf
        if not outage:
            port.give_up_slot()
            await trio.sleep(rest_seconds)
        elif not _was_cut_short(failed, models):
            await _park(port, outage, until_ms, rest_seconds)
        if is_agents_limit:
            port.scope.deadline = trio.current_time() + time_left
    raise AssertionError("unreachable")


async def _park(port: TurnPort, outage: Outage, until_ms: int, rest_seconds: float) -> None:
    session = port.session
    await port.park(outage, until_ms)
    deadline = trio.current_time() + (until_ms - session.clock.now_ms()) / 1000
    await trio.sleep_until(min(trio.current_time() + rest_seconds, deadline))
    if not await session.services.outages.wait_for_end(outage, deadline):
        waited = f"No model came back within {session.agent.outage_seconds:g} s."
        raise RunFailedError(outage.kind, f"{outage.reason} {waited}")
    await port.turn.slot.take()
    await port.resume()
    await port.lock()


def _was_cut_short(failed: ChainError, models: Sequence[Model]) -> bool:
    """Whether the turn had fallen back earlier, and so did not ask its first model this time."""
    refs = [model.info.ref for model in models]
    return next(iter(failed.failures)) in refs[1:] and refs[0] not in failed.failures


def _chain_error_behind(error: BaseException | None) -> ChainError | None:
    """A turn may also fail because the summary that it needed could not be written."""
    while error is not None and not isinstance(error, ChainError):
        error = error.__cause__
    return error
