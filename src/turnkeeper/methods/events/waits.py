"""From the runtime's events to `wait` events."""

from turnkeeper.access.waits import reaches_wait
from turnkeeper.methods.events.audience import Audience
from turnkeeper.protocol.events import Event
from turnkeeper.runtime.services import events


def tell_of_waits(audience: Audience, event: events.Event) -> None:
    """A listener of the runtime. Those who get a session's runs get the waits that they reach."""
    if isinstance(event, events.WaitChanged):
        key, wait = event.session_key, event.wait
        told = Event("wait", {"sessionKey": key, "wait": wait}, numbered=False)
        run_id = wait.run_id if wait.status == "open" else wait.follow_up_id
        for caller in audience.of_runs(key):
            if reaches_wait(caller.grant, wait):
                caller.tell_of_run((key, run_id), told)
