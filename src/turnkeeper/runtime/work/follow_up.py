"""The first part of a follow-up run: putting a wait's outcome into the conversation."""

from functools import partial

from msgspec.structs import replace

from turnkeeper.runs.record import ParentRun
from turnkeeper.runs.waits import Wait, outcome_call, outcome_of_unrun
from turnkeeper.runs.work import FollowUp
from turnkeeper.runtime.actor.ports import TurnPort
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.work.host import SessionTurnHost
from turnkeeper.runtime.work.setup import prepare_turn
from turnkeeper.runtime.work.subagents import Delegation
from turnkeeper.sessions.routing import may_send
from turnkeeper.sessions.rows import is_paused
from turnkeeper.transcript.context import Context
from turnkeeper.turn.calls import Caller
from turnkeeper.turn.loop import caller_for


async def tell_outcome(
    port: TurnPort, host: SessionTurnHost, delegation: Delegation, work: FollowUp
) -> bool:
    """Store the `wait_outcome` call and its result, running the tool if it was approved.

    After a crash this does only what is left. Returns `False`, with nothing stored, if the wait
    was cancelled while this run was queued.
    """
    session, progress = port.session, port.turn.progress
    stored = await session.storage.waits.find(work.wait_id)
    if not (stored and stored.decision and stored.stage in ("decided", "started")):
        return False
    wait, start = stored.wait, partial(port.start_follow_up, work.wait_id)
    if not progress.messages:
        progress.add(message := outcome_call(wait, session.clock.now_ms()))
        await host.store(message, port.run.record.entry_id)
    elif len(progress.messages) > 1 or not host.unanswered_calls():
        await start(False)  # The crash may have come just before this mark.
        return True
    else:
        host.watch_calls(progress.messages[0])
    if wait.status == "approved":
        caller = await _caller_of(wait, port, host, delegation)
        await caller.answer_approved(progress.messages[0].tool_calls[0], wait, start)
    else:
        await host.store(outcome_of_unrun(wait, stored.decision, session.clock.now_ms()))
        await start(False)
    return True


def may_answer(port: TurnPort) -> bool:
    """Whether the model may speak in this session. A follow-up runs even where it may not."""
    session, row = port.session, port.session.row_or_new()
    policy = session.services.config.session.send_policy
    return row.archived_at is None and not is_paused(row) and may_send(session.key, row, policy)


async def _caller_of(
    wait: Wait, port: TurnPort, host: SessionTurnHost, delegation: Delegation
) -> Caller:
    """A sub-agent's call runs with that agent's tools, which the chat's agent may not have."""
    if not wait.subagents:
        return host.caller
    child = SessionView(wait.subagents[-1], port.session.services)
    if child.agent_id not in child.services.config.agents:
        return replace(host.caller, tools=())
    await child.storage.refresh_row(child.key)
    above = tuple(ParentRun(key, port.run.id) for key in (wait.session_key, *wait.subagents[:-1]))
    request = replace(port.run.request, model=None, parents=above)
    turn = await prepare_turn(child, port.run.id, request, Context)
    return caller_for(delegation.bind(turn), host)
