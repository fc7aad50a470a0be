"""The handlers of `wake`, `system-event` and `last-heartbeat`."""

from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.system import SystemEvent, Wake


async def wake(call: Call, params: Wake) -> Json:
    """Give a session a note that people do not see. With `mode: "now"` the agent takes a turn."""
    session = call.session(params.session_key or "main", params.agent_id)
    await call.runtime.wake(params.text, now=params.mode == "now", key=session.key)
    return {"ok": True}


async def system_event(call: Call, params: SystemEvent) -> Json:
    """Do as `wake` does, for the main session's next turn."""
    return await wake(call, Wake(params.text, "next-heartbeat"))


async def last_heartbeat(call: Call, params: Params) -> Json | None:
    """Gives `{ts, status, durationMs}`, or null if there has been none since the start."""
    if (outcome := call.hub.run_events.last_heartbeat) is None:
        return None
    status = {"reply": "sent", "silence": "ok-token"}.get(outcome.status, "failed")
    duration_ms = outcome.ended_at - (outcome.started_at or outcome.ended_at)
    return {"ts": outcome.ended_at, "status": status, "durationMs": duration_ms}
