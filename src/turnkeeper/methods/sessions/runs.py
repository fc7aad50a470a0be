"""The `sessions.*` methods that start and end runs."""

from collections.abc import Sequence

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.methods.submission import acknowledgement, submit
from turnkeeper.protocol.attachments import blocks_of
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import sessions
from turnkeeper.runs.record import Request


async def sessions_send(call: Call, params: sessions.Send) -> Json:
    """Do as `chat.send` does, for a session that exists."""
    session = await call.existing(params.target)
    run_id = params.idempotency_key or call.runtime.clock.new_id()
    return acknowledgement(await submit(call, session, _request_of(params), run_id))


async def sessions_steer(call: Call, params: sessions.Send) -> Json:
    """Do as `sessions.send` does, then abort the earlier runs. Adds `interruptedActiveRun`."""
    session = await call.existing(params.target)
    # Only earlier runs are aborted, so a refusal or a repeat interrupts nothing.
    earlier = session.active_runs()
    run_id = params.idempotency_key or call.runtime.clock.new_id()
    run = await submit(call, session, _request_of(params), run_id)
    if run.id in (ids := [each.id for each in session.active_runs()]):
        earlier = session.active_runs()[: ids.index(run.id)]  # Other gateways' runs too.
    # The last goes first, or the end of one would start the next.
    ended = [] if run.repeated else [await other.abort() for other in reversed(earlier)]
    return acknowledgement(run) | ({"interruptedActiveRun": True} if any(ended) else {})


async def sessions_abort(call: Call, params: sessions.Abort) -> Json:
    """End a session's runs, or one run. Gives `{abortedRunId, status}`."""
    ended: Sequence[str]
    if params.key:
        ended = await call.session(params.key, params.agent_id).abort(params.run_id)
    elif params.run_id:
        run = await call.find_run(params.run_id)
        ended = [run.id] if run and await run.abort() else []
    else:
        raise InvalidRequestError("invalid sessions.abort params: key or runId is required")
    status = "aborted" if ended else "no-active-run"
    return {"ok": True, "abortedRunId": next(iter(ended), None), "status": status}


def _request_of(params: sessions.Send) -> Request:
    return Request(
        text=params.message,
        files=blocks_of(params.attachments),
        thinking_level=params.thinking,
        timeout_seconds=params.timeout_ms / 1000 or None,
    )
