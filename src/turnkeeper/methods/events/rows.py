"""From the runtime's events to `sessions.changed`, `session.message` and `session.operation`."""

from collections.abc import Collection
from typing import get_args

from turnkeeper.methods.caller import Caller
from turnkeeper.methods.events.audience import Audience
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.messages import Json, bounded
from turnkeeper.protocol.rows import flattened
from turnkeeper.runtime.handles.info import SessionInfo
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services import events
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import is_shown

_REASONS = {"restore": "checkpoint-restore"}


def current_info(runtime: Runtime, session: Session) -> SessionInfo:
    """`Session.info` with no wait, so that events keep their order. A missing row is empty."""
    row = runtime.storage.row(session.key)
    agent = runtime.config.agents.get(session.agent_id)
    model = runtime.models.describe(agent, row.chosen_model if row else None) if agent else None
    located = runtime.storage.located(session.key, row) if row else Row()
    runs = session.active_runs()
    active, parked = [run.id for run in runs], runs[0].parked if runs else None
    return SessionInfo(session.key, session.agent_id, located, model, active, parked)


class RowEvents:
    """A listener of the runtime. Each of its events carries the session's row."""

    KINDS = tuple(kind for kind in get_args(events.Event) if kind is not events.TextStreamed)
    """It is spared the events that come with every chunk."""

    def __init__(self, audience: Audience, runtime: Runtime) -> None:
        self._audience, self._runtime = audience, runtime

    def __call__(self, event: events.Event) -> None:
        key = event.session_key
        if not (callers := self._audience.of_row(key)):
            return
        match event:
            case events.RowChanged():
                reason = _REASONS.get(event.reason, event.reason)
                compacted = {"compacted": True} if reason == "compact" else {}
                self._send(callers, key, "sessions.changed", {"reason": reason, **compacted})
            case events.RunStarted():
                phase = {"phase": "start", "runId": event.run_id}
                self._send(callers, key, "sessions.changed", phase, event.run_id)
            case events.RunParked() | events.RunResumed():
                reason = "parked" if isinstance(event, events.RunParked) else "resumed"
                self._send(callers, key, "sessions.changed", {"reason": reason}, event.run_id)
            case events.RunEnded() if event.outcome.started_at is not None:
                failed = event.outcome.status == "error"
                phase = {"phase": "error" if failed else "end", "runId": event.run_id}
                self._send(callers, key, "sessions.changed", phase, event.run_id)
            case events.EntryStored(entry=entry) if is_shown(entry):
                for follower in (caller for caller in callers if key in caller.feeds):
                    follower.feeds[key].wake()
                callers = [caller for caller in callers if key not in caller.feeds]
                message = {"message": bounded(entry), "messageId": entry.id}
                self._send(callers, key, "session.message", message, entry.run_id, entry)
            case events.CompactionStarted() | events.CompactionEnded():
                self._send(callers, key, "session.operation", _operation(event), event.run_id)

    def _send(
        self,
        callers: Collection[Caller],
        key: str,
        name: str,
        fields: Json,
        run_id: str | None = None,
        entry: Entry | None = None,
    ) -> None:
        runtime = self._runtime
        payload = flattened(current_info(runtime, runtime.session(key)))
        payload |= {"ts": runtime.clock.now_ms(), **fields}
        event = Event(name, payload, entry, numbered=False)
        for caller in callers:
            caller.tell_of_run((key, run_id or ""), event)


def _operation(event: events.CompactionStarted | events.CompactionEnded) -> Json:
    fields: Json = {"operationId": event.run_id, "operation": "compact", "phase": "start"}
    if isinstance(event, events.CompactionEnded):
        fields |= {"phase": "end", "completed": not event.error, "reason": event.error}
    return fields
