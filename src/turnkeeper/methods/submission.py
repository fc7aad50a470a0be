"""Sending a client's message to its session. Every method that starts a run shares this."""

from collections.abc import Awaitable, Callable, Sequence

from turnkeeper.errors import ConfigError, InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.methods.events.parking import parked_event
from turnkeeper.protocol import outcomes
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.messages import Json
from turnkeeper.runs.record import Request
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session


async def submit(
    call: Call, session: Session, request: Request, run_id: str, authorised: bool | None = None
) -> Run:
    """`Session.submit`, with the run's events sent to the caller after the response."""
    return await start_run(
        call, session, run_id, lambda: session.submit(request, run_id, authorised=authorised)
    )


async def start_run(
    call: Call, session: Session, run_id: str, start: Callable[[], Awaitable[Run]]
) -> Run:
    """Call `start`, which makes the run `run_id`, and have the caller get that run's events."""
    hold = call.expect_run(session, run_id)
    run = await start()
    outcome = run.outcome_nowait()
    is_stop = outcome and outcome.stopped is not None
    if run.repeated and outcome and not is_stop and not hold.has_ended:
        ending = call.hub.run_events.ending(session.key, run_id, outcome)
        call.caller.tell_of_run((session.key, run_id), ending, is_last=True)
    if run.repeated and run.parked:  # The caller may have been away when that was told.
        hold.events.append(parked_event(session.key, run_id, run.parked))
    if call.caller.is_openclaws_tui and not (run.repeated or is_stop):
        # That client hangs if it reads the acknowledgement and a whole quick run at once, unless a
        # delta comes before the lifecycle's start. It shows nothing for a delta with no message.
        empty = {"runId": run_id, "sessionKey": session.key, "seq": 0, "state": "delta"}
        hold.events.insert(0, Event("chat", empty | {"deltaText": ""}, numbered=False))
    return run


def model_ref(call: Call, session: Session, name: str) -> str:
    """The `provider/model` that a caller means by `name`. Raises `InvalidRequestError`."""
    try:
        return call.runtime.models.resolve(name, call.agent(session.agent_id)).info.ref
    except ConfigError as error:
        raise InvalidRequestError(str(error)) from None


def acknowledgement(run: Run) -> Json:
    """The answer to a method that started `run`. A `/stop` is answered as an abort is."""
    outcome = run.outcome_nowait()
    if outcome and outcome.stopped is not None:
        return aborted(outcome.stopped)
    status = outcomes.repeated(outcome) if run.repeated else {"status": "started"}
    return {"runId": run.id, **status, "sessionKey": run.session_key}


def aborted(run_ids: Sequence[str]) -> Json:
    return {"ok": True, "aborted": bool(run_ids), "runIds": run_ids}
