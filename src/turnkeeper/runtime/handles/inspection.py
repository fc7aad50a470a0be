"""Looking inside a session and a runtime. Nothing here starts an actor or changes anything."""

import heapq
import os
from collections.abc import Sequence
from typing import Literal

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper.compaction.budget import Budget, budget_for
from turnkeeper.models.health import ModelStatus
from turnkeeper.models.model import ModelInfo, ToolSpec
from turnkeeper.runs.record import Request
from turnkeeper.runs.work import Compact
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.runtime.work import setup
from turnkeeper.sessions.reset import Expiry, expiry, policy_for
from turnkeeper.sessions.rows import Checkpoint
from turnkeeper.transcript.context import Context, Size
from turnkeeper.transcript.entries import Entry, epoch_ms
from turnkeeper.transcript.messages import AssistantMessage, Message
from turnkeeper.transcript.recall import TOOL_NAME as RECALL_TOOL
from turnkeeper.turn.prompt import estimate_prompt

PREVIEW_RUN_ID = "preview"
"""What an `instructions` function is given as the run's id, when nothing is going to run."""

_Doing = Literal["waiting for lock", "waiting for model", "answering", "compacting", "queued"]


class NextRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What the model would be sent now, ahead of a new message."""

    model: ModelInfo
    budget: Budget
    size: Size
    system: str
    system_tokens: int
    tools: Sequence[ToolSpec]
    tool_tokens: int
    messages: Sequence[Message]
    starts_with_summary: bool
    reset_due: Expiry | None = None
    """Why the next message starts a new conversation. The request then has no earlier messages."""


class TokenCount(msgspec.Struct, frozen=True, rename="camel"):
    """The provider's count for one model call."""

    at: int
    prompt_tokens: int
    output_tokens: int


class Compacted(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """An old compaction has lost its checkpoint, and with it `tokens_after` and `reason`."""

    at: int
    summary: str
    tokens_before: int | None
    tokens_after: int | None = None
    reason: str | None = None
    checkpoint_id: str | None = None
    abandoned: bool = False
    """Whether the conversation has gone back to before it."""


class TokenHistory(msgspec.Struct, frozen=True, rename="camel"):
    """The sizes of a session's model calls, and its compactions, each oldest first."""

    calls: Sequence[TokenCount]
    compactions: Sequence[Compacted]


class BusyActor(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    key: str
    doing: _Doing
    queued: int
    run_id: str | None = None
    running_ms: int | None = None
    lock_pid: int | None = None
    """The process that holds its write lock: this one, or the one that it waits for."""
    lock_ms: int | None = None
    """How long it has held the lock, or waited for it."""


class Activity(msgspec.Struct, frozen=True, rename="camel", kw_only=True):
    """What this runtime is doing now."""

    actors: int
    busy: int
    turns: int
    """Those that have a slot."""
    turn_slots: int
    queued: int
    """Acknowledged messages whose turn has not begun."""
    parked: int
    """Runs that wait for a model that is out."""
    locks_held: int
    lock_waiters: int
    busiest: Sequence[BusyActor]
    """Those that wait for a lock, then the longest queues, then the longest turns."""
    models: Sequence[ModelStatus]
    """Whether each model that this runtime has used is out, and why."""


async def next_request(services: Services, key: str, context: Context) -> NextRequest:
    session, row, clock = SessionView(key, services), services.storage.row(key), services.clock
    policy = row and policy_for(key, row, services.config.session)
    reset_due = expiry(row, policy, clock.now_ms(), clock.zone) if row and policy else None
    if reset_due:
        context = Context()
    turn = await setup.prepare_turn(session, PREVIEW_RUN_ID, Request(text=""), lambda: context)
    if reset_due:  # The reset gives the session a past, and so the tool that searches it.
        withheld = set(turn.withheld()) - {RECALL_TOOL}
        turn = replace(turn, withheld=lambda: withheld)
    model = turn.models[0].info
    budget = budget_for(model, session.agent)
    overhead, system_tokens = turn.overhead_tokens(model), estimate_prompt(turn.system)
    return NextRequest(
        model=model,
        budget=budget,
        size=context.size(overhead),
        system=turn.system,
        system_tokens=system_tokens,
        tools=[tool.spec for tool in turn.offered(model)],
        tool_tokens=overhead - system_tokens,
        messages=setup.messages_for(context, budget, session.agent),
        starts_with_summary=bool(context.summary),
        reset_due=reset_due,
    )


def token_history(
    entries: Sequence[Entry], checkpoints: Sequence[Checkpoint], latest: Entry | None
) -> TokenHistory:
    """`latest` is the context's compaction.

    Checkpoints outlive a rotation, and entries outlive the cap on checkpoints.
    """
    current = _leading_to(latest, checkpoints)
    calls: list[TokenCount] = []
    summaries = {entry.id: entry.summary for entry in entries if entry.summary}
    compactions = [
        _checkpointed(each, summaries.get(each.post_compaction.entry_id or ""), each not in current)
        for each in checkpoints
    ]
    known = {each.post_compaction.entry_id for each in checkpoints}
    for entry in entries:
        usage = entry.message.usage if isinstance(entry.message, AssistantMessage) else None
        at = epoch_ms(entry.timestamp) or 0
        if usage and usage.prompt_tokens:
            calls.append(TokenCount(at, usage.prompt_tokens, usage.output))
        elif entry.type == "compaction" and entry.id not in known:
            compactions.append(Compacted(at, entry.summary or "", entry.tokens_before))
    return TokenHistory(calls, sorted(compactions, key=lambda each: each.at))


def activity(supervisor: Supervisor, limit: int) -> Activity:
    services, states = supervisor.services, supervisor.sessions.values()
    blocked, slots = services.statistics.blocked, services.slots
    busy = [_busy(each) for each in states if each.queue or each.compaction or each.key in blocked]
    return Activity(
        actors=len(states),
        busy=len(busy),
        turns=slots.taken,
        turn_slots=slots.total,
        queued=sum(actor.queued for actor in busy),
        parked=sum(actor.doing == "waiting for model" for actor in busy),
        locks_held=sum(actor.lock_ms is not None and actor.key not in blocked for actor in busy),
        lock_waiters=len(blocked),
        busiest=heapq.nlargest(
            limit, busy, lambda each: (each.key in blocked, each.queued, each.running_ms or 0)
        ),
        models=services.outages.statuses(),
    )


def _leading_to(latest: Entry | None, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints that the conversation has passed through, as opposed to gone back from."""
    found: list[Checkpoint] = []
    wanted: str | None = latest.id if latest else ""
    for each in reversed(checkpoints):
        if wanted is None or (wanted and each.post_compaction.entry_id in (wanted, None)):
            found.append(each)
            wanted = each.follows
    return found


def _checkpointed(made: Checkpoint, whole_summary: str | None, abandoned: bool) -> Compacted:
    sizes = (made.tokens_before, made.tokens_after)
    summary = whole_summary or made.summary or ""
    return Compacted(made.created_at, summary, *sizes, made.reason, made.checkpoint_id, abandoned)


def _busy(state: SessionState) -> BusyActor:
    turn, blocked = state.queue.turn, state.services.statistics.blocked.get(state.key)
    started_at = turn.started_at if turn else None
    running = turn.runs if turn and started_at is not None else ()
    locked_at = state.writer.locked_at
    since, pid = blocked or (locked_at, None if locked_at is None else os.getpid())
    doing: _Doing = "compacting" if state.compaction else "queued"
    if running and not isinstance(running[0].work, Compact):
        doing = "waiting for model" if running[0].parked else "answering"
    return BusyActor(
        key=state.key,
        doing="waiting for lock" if blocked else doing,
        queued=sum(run not in running for run in state.queue.active) if state.is_owner else 0,
        run_id=running[0].id if running else None,
        running_ms=None if started_at is None else state.clock.now_ms() - started_at,
        lock_pid=pid,
        lock_ms=None if since is None else round((trio.current_time() - since) * 1000),
    )
