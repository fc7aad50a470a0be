"""What a session has accepted and its transcript does not show yet. This changes nothing."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import trio

from turnkeeper.runs.machine import Placement
from turnkeeper.runtime.actor.children import ActiveTurn, Setback
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.transcript.messages import Sender

MAX_TEXT_CHARS = 8000


class PendingRun(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A run that has not ended, or that ended before its message could be stored."""

    run_id: str
    status: Literal["queued", "running", "failed", "stopped"]
    text: str | None = None
    """The start of a person's message, while it is not in the transcript."""
    sender: Sender | None = None
    cause: str | None = None
    """Why it failed."""
    parked: RunParked | None = None
    model: str | None = None
    """The model that is being asked."""
    silent_ms: int | None = None
    """How long ago that model was asked, or last wrote."""
    setbacks: Sequence[Setback] = ()
    """The model calls that have failed since one last succeeded."""


class Pending(msgspec.Struct, frozen=True):
    """A session's runs that its history does not show yet, and whether it is compacting.

    Only the runtime that does a session's work knows of its model calls and its compaction.
    """

    runs: Sequence[PendingRun] = ()
    """Oldest first."""
    is_compacting: bool = False


def pending_in(state: SessionState | None) -> Pending:
    """`state` is `None` for a session with no actor, which has nothing pending."""
    if state is None:
        return Pending()
    runs = (_described(run, state.queue.turn) for run in state.queue if run.is_chat)
    return Pending(list(filter(None, runs)), state.compaction is not None)


def _described(run: LiveRun, turn: ActiveTurn | None) -> PendingRun | None:
    request, outcome = run.request, run.outcome
    is_unstored = run.run_state.placement in (Placement.PENDING, Placement.UNKNOWN)
    text = request.text[:MAX_TEXT_CHARS] if is_unstored and request.origin == "person" else None
    if outcome:
        if text is None or outcome.status not in ("error", "aborted"):
            return None
        if outcome.status == "aborted":
            return PendingRun(run.id, "stopped", text, request.sender)
        return PendingRun(run.id, "failed", text, request.sender, outcome.text)
    if not (turn and run in turn.runs):
        return PendingRun(run.id, "queued", text, request.sender, parked=run.parked)
    if run is not turn.leader or run.parked or turn.between_calls.is_set():
        return PendingRun(run.id, "running", text, request.sender, parked=run.parked)
    silent_ms = round((trio.current_time() - turn.heard_at) * 1000)
    setbacks = tuple(turn.setbacks)
    return PendingRun(run.id, "running", model=turn.model, silent_ms=silent_ms, setbacks=setbacks)
