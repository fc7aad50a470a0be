"""From the runtime's `RunParked` and `RunResumed` to the `run.parked` event."""

from turnkeeper.methods.events.audience import Audience
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.rows import parked_of
from turnkeeper.runtime.services.events import Event as RuntimeEvent
from turnkeeper.runtime.services.events import RunParked, RunResumed


def parked_event(key: str, run_id: str, parked: RunParked | None) -> Event:
    """An event of its own, because OpenClaw's clients know only their four `chat` states."""
    payload = {"runId": run_id, "sessionKey": key, "parked": parked and parked_of(parked)}
    return Event("run.parked", payload, numbered=False)


def tell_of_parking(audience: Audience, event: RuntimeEvent) -> None:
    """A listener of the runtime."""
    if isinstance(event, RunParked | RunResumed):
        run = (event.session_key, event.run_id)
        told = parked_event(*run, event if isinstance(event, RunParked) else None)
        for caller in audience.of_runs(event.session_key):
            caller.tell_of_run(run, told)
