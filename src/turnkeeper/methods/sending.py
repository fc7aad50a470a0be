"""The methods that start a run and answer as soon as it is durable, and those that end one."""

from collections.abc import Sequence

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol import frames, outcomes
from turnkeeper.protocol.attachments import images_of
from turnkeeper.protocol.frames import ADMIN
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import sessions
from turnkeeper.protocol.params.chat import ChatAbort, ChatSend
from turnkeeper.runs.record import Request
from turnkeeper.runtime.commands import parse_command
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import Inbound
from turnkeeper.transcript.messages import Sender

_RESETS = ("new", "reset")
_SETTINGS = ("model", "think", "verbose", "queue")


async def submit(
    call: Call, session: Session, request: Request, run_id: str, authorised: bool | None = None
) -> Run:
    """Every message from a client comes through here, with no checkpoint on the way."""
    is_operators = authorised is None and not (request.sender or request.route)
    if request.respond and (authorised or is_operators) and _takes_admin(request.text):
        call.client.grant.require(ADMIN)
    hold = call.expect_run(session, run_id)
    run = await session.submit(request, run_id, authorised=authorised)
    outcome = run.outcome_nowait()
    if run.repeated and outcome and outcome.stopped is None and not hold.has_ended:
        ending = call.hub.relay.ending(session.key, run_id, outcome)
        call.client.tell_of_run((session.key, run_id), ending, False, True)
    is_stop = outcome and outcome.stopped is not None
    if call.client.is_openclaws_tui and not (run.repeated or is_stop):
        # If it reads the acknowledgement and a whole quick run at once, it waits for ever, unless
        # a delta comes before the lifecycle's start. It shows nothing for one with no message.
        empty = {"runId": run_id, "sessionKey": session.key, "seq": 0, "state": "delta"}
        hold.events.insert(0, (frames.event("chat", empty | {"deltaText": ""}), False))
    return run


def acknowledgement(run: Run) -> Json:
    outcome = run.outcome_nowait()
    if outcome and outcome.stopped is not None:
        return _aborted(outcome.stopped)
    status = outcomes.repeated(outcome) if run.repeated else {"status": "started"}
    return {"runId": run.id, **status, "sessionKey": run.session_key}


async def chat_send(call: Call, params: ChatSend) -> Json:
    route = params.route.inbound(params.agent_id) if params.route else _originating(params)
    if params.session_key:
        session = call.session(params.session_key, params.agent_id)
    elif route:
        session = call.route(route)
    else:
        raise InvalidRequestError(
            "invalid chat.send params: must have required property 'sessionKey', or 'route'"
        )
    request = Request(
        text=params.message,
        images=images_of(params.attachments),
        sender=Sender(params.sender.id, params.sender.name) if params.sender else None,
        metadata=params.metadata,
        route=route,
        respond=params.respond,
        thinking_level=params.thinking,
        timeout_seconds=params.timeout_ms / 1000 or None,
        resume_session_id=params.session_id,
    )
    authorised = False if params.suppress_command_interpretation else params.authorised
    return acknowledgement(await submit(call, session, request, params.idempotency_key, authorised))


async def sessions_send(call: Call, params: sessions.Send) -> Json:
    session = await call.existing(params.key, params.agent_id)
    run_id = params.idempotency_key or call.runtime.clock.new_id()
    return acknowledgement(await submit(call, session, _request_of(params), run_id))


async def sessions_steer(call: Call, params: sessions.Send) -> Json:
    """Only the runs before this one are aborted, so a refusal or a repeat interrupts nothing."""
    session = await call.existing(params.key, params.agent_id)
    earlier = session.active_runs()
    run_id = params.idempotency_key or call.runtime.clock.new_id()
    run = await submit(call, session, _request_of(params), run_id)
    if run.id in (ids := [each.id for each in session.active_runs()]):
        earlier = session.active_runs()[: ids.index(run.id)]  # With those on other gateways.
    # The last goes first, or the end of one would start the next.
    ended = [] if run.repeated else [await other.abort() for other in reversed(earlier)]
    return acknowledgement(run) | ({"interruptedActiveRun": True} if any(ended) else {})


async def chat_abort(call: Call, params: ChatAbort) -> Json:
    return _aborted(await call.session(params.session_key, params.agent_id).abort(params.run_id))


async def sessions_abort(call: Call, params: sessions.Abort) -> Json:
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


def _aborted(run_ids: Sequence[str]) -> Json:
    return {"ok": True, "aborted": bool(run_ids), "runIds": run_ids}


def _takes_admin(text: str) -> bool:
    """Whether it is a slash command that does what a writer may not do by a method."""
    command, argument = parse_command(text) or (None, "")
    name = command and command.name
    return name in _RESETS or (name in _SETTINGS and bool(argument))


def _request_of(params: sessions.Send) -> Request:
    return Request(
        text=params.message,
        images=images_of(params.attachments),
        thinking_level=params.thinking,
        timeout_seconds=params.timeout_ms / 1000 or None,
    )


def _originating(params: ChatSend) -> Inbound | None:
    """OpenClaw's way to give a route."""
    channel, peer = params.originating_channel, params.originating_to
    if not (channel or peer):
        return None
    if not (channel and peer):
        raise InvalidRequestError("originatingChannel and originatingTo are given together.")
    in_group = keys.is_group((params.session_key or "").lower())
    account, thread = params.originating_account_id, params.originating_thread_id
    return Inbound(
        channel, peer, "group" if in_group else "direct", account, thread, params.agent_id
    )
