"""The handlers of `agent` and `agent.*`."""

import uuid

import trio

from turnkeeper.errors import RunFailedError
from turnkeeper.methods.call import Call
from turnkeeper.methods.submission import model_ref, submit
from turnkeeper.protocol import outcomes
from turnkeeper.protocol.attachments import blocks_of
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params.chat import Agent, AgentWait
from turnkeeper.protocol.params.system import Identity
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions.listing import Query

_LOOK_AGAIN_SECONDS = 0.25


class AgentRunError(RunFailedError):
    """The failure of `agent`'s run. It is the only refusal that has a payload."""

    def __init__(self, run_id: str, outcome: Outcome) -> None:
        super().__init__(outcome.error_kind or "internal", outcome.text)
        self.payload = {"runId": run_id, **outcomes.repeated(outcome)}


async def agent(call: Call, params: Agent) -> Json:
    """Send a message and wait for its outcome.

    Over WebSocket there are two responses with one id: `status: "accepted"`, and then `{status,
    result: {payloads, meta}}` or a refusal. Over HTTP there is only the second. `timeout` is in
    seconds. `provider` and `model` need admin.
    """
    session = await _session_of(call, params)
    model = "/".join(filter(None, (params.provider, params.model)))
    request = Request(
        text=params.message,
        files=blocks_of(params.attachments),
        settings=params.settings,
        route=params.inbound if params.deliver else None,
        model=model_ref(call, session, model) if model else None,
        thinking_level=params.thinking,
        extra_instructions=params.extra_system_prompt,
        timeout_seconds=params.timeout or None,
    )
    if params.label:
        await session.patch(label=params.label)
    run = await submit(call, session, request, params.idempotency_key)
    if not (run.repeated and run.outcome_nowait()):
        accepted = {"status": "accepted", "acceptedAt": call.now_ms()}
        call.respond_early({"runId": run.id, "sessionKey": session.key, **accepted})
    outcome = await run.outcome()
    if outcome.status == "error":
        raise AgentRunError(run.id, outcome)
    return {"runId": run.id, **outcomes.agent_result(outcome, call.info(session))}


async def agent_wait(call: Call, params: AgentWait) -> Json:
    """Wait for a run's outcome. Gives `{status}`: `ok`, `error` or `timeout`.

    With no `sessionKey`, it waits for the latest run of that id in any session.
    """
    run = await call.find_run(params.run_id, params.session_key)
    with trio.move_on_after(params.timeout_ms / 1000):
        while run is None:  # Its message may be on its way.
            await trio.sleep(_LOOK_AGAIN_SECONDS)
            run = await call.find_run(params.run_id, params.session_key)
        await run.outcome()
    if outcome := run and run.outcome_nowait():
        return {"runId": params.run_id, **outcomes.waited(outcome)}
    phase = "gateway_draining" if run else "queue"
    return {"runId": params.run_id, "status": "timeout", "timeoutPhase": phase}


async def agent_identity_get(call: Call, params: Identity) -> Json:
    """Gives `{agentId, name, avatar}`."""
    key = params.session_key
    agent = call.agent(call.session(key, params.agent_id).agent_id if key else params.agent_id)
    name = agent.name or "Assistant"
    return {"agentId": agent.id, "name": name, "avatar": name[0].upper(), "avatarStatus": "none"}


async def _session_of(call: Call, params: Agent) -> Session:
    agent_id = None if params.session_key else call.agent(params.agent_id).id
    if target := params.target:
        return call.session(*target)
    if params.session_id:
        agent_ids = [agent_id] if agent_id and params.agent_id else None
        found = await call.sessions(Query(agent_ids=agent_ids, session_id=params.session_id))
        if found.sessions:
            return call.session(found.sessions[0].key)
        return call.session(f"explicit:{params.session_id}", agent_id)
    # Named after the idempotency key, so that a repeat finds the same run.
    return call.session(f"explicit:{uuid.uuid5(uuid.NAMESPACE_OID, params.idempotency_key)}")
