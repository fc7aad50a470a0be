"""From the runtime's events to `chat` and `agent` events.

Invariants:

- A run has exactly one last `chat` event, and all of its text is sent as deltas before that.
- A run's deltas add up to its text. Text that starts again is marked with `replace`.
- A run gets at most one delta in `DELTA_SECONDS`. An alarm sends what was held back.
"""

from collections.abc import Collection
from functools import partial

import trio

from turnkeeper.clock import Clock
from turnkeeper.methods.caller import Caller, RunKey
from turnkeeper.methods.events.audience import Audience
from turnkeeper.protocol import outcomes
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.messages import MAX_TEXT_CHARS, Json, said, said_by_gateway
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.services import events
from turnkeeper.runtime.services.alarms import Alarms
from turnkeeper.sessions.keys import agent_of
from turnkeeper.transcript.entries import Entry
from turnkeeper.turn.progress import continuation

DELTA_SECONDS = 0.15
_LONG_CHARS = 100_000
_GRAIN_SECONDS = 0.01  # Deltas that fall due this close together share a wake-up.


class RunStream:
    """What callers have been sent of one run."""

    __slots__ = ("ids", "is_held_back", "quiet_until", "run", "sent", "seq", "text")

    def __init__(self, key: str, run_id: str, is_heartbeat: bool = False) -> None:
        self.run = (key, run_id)
        self.ids: Json = {
            "runId": run_id,
            "sessionKey": key,
            "agentId": agent_of(key),
            "isHeartbeat": is_heartbeat,
        }
        self.seq = 0
        self.text = self.sent = ""
        """The reply so far, and how much of it has gone out as deltas."""
        self.is_held_back = False
        """True while an alarm is set for text that came before `quiet_until`."""
        self.quiet_until = float("-inf")


class RunEvents:
    """A listener of the runtime."""

    def __init__(self, audience: Audience, clock: Clock) -> None:
        self._audience, self._clock = audience, clock
        self._running: dict[RunKey, RunStream] = {}
        self.alarms = Alarms()
        self.last_heartbeat: Outcome | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.TextStreamed():
                self._streamed(self._stream_of(event.session_key, event.run_id), event.text)
            case events.RunStarted():
                self._started(event)
            case events.RunEnded():
                self._ended(event)
            case events.ToolStarted():
                self._tool_started(event)
            case events.ToolProgressed():
                self._tool_progressed(event)
            case events.ToolFinished():
                self._tool_finished(event)
            case events.FellBack():
                data = {
                    "phase": "fallback_step",
                    "fallbackStepFromModel": event.from_model,
                    "fallbackStepFromFailureReason": event.kind,
                    "fallbackStepFromFailureDetail": event.reason,
                }
                self._agent(self._stream_of(event.session_key, event.run_id), "lifecycle", data)
            case events.CompactionStarted() | events.CompactionEnded() if event.reason != "manual":
                self._compacting(event)
            case events.Notice():
                run_id = f"notice-{self._clock.new_id()}"
                # Terminal UIs show a `command` message as a line of the system's.
                message = said_by_gateway(event.text, self._clock.now_ms()) | {"command": True}
                self.aside(event.session_key, run_id, {"message": message, "notice": True})

    def aside(self, key: str, run_id: str, fields: Json, entry: Entry | None = None) -> None:
        """Put a message in the chat that answers no run. `entry` is where it is stored, if so."""
        payload = {**RunStream(key, run_id).ids, "seq": 1, "state": "final", **fields}
        event = Event("chat", payload, entry)
        for caller in self._audience.of_runs(key):
            caller.tell(event)

    def ending(self, key: str, run_id: str, outcome: Outcome) -> Event:
        """A finished run's last event, once more."""
        payload = {**RunStream(key, run_id).ids, "seq": 1, **outcomes.terminal(outcome)}
        return Event("chat", payload, numbered=False)

    def _stream_of(self, key: str, run_id: str) -> RunStream:
        """Made on first use, because a run may have begun before the gateway did."""
        stream = self._running.get((key, run_id))
        return stream or self._running.setdefault((key, run_id), RunStream(key, run_id))

    def _started(self, event: events.RunStarted) -> None:
        stream = self._stream_of(event.session_key, event.run_id)
        stream.ids["isHeartbeat"] = event.origin == "heartbeat"
        stream.ids["sessionId"] = event.session_id
        self._agent(stream, "lifecycle", {"phase": "start", "startedAt": self._clock.now_ms()})

    def _streamed(self, stream: RunStream, text: str) -> None:
        stream.text = text
        # After a retry the text starts again, and nothing is sent until it differs.
        if stream.is_held_back or stream.sent.startswith(text):
            return
        # Each delta repeats the whole text, so those of a very long reply come ever more seldom.
        if _LONG_CHARS < len(stream.sent) <= len(text) < 1.1 * len(stream.sent):
            return
        if (now := trio.current_time()) >= stream.quiet_until:
            self._delta(stream)
            stream.quiet_until = now + DELTA_SECONDS
        else:
            stream.is_held_back = True
            due_at = (stream.quiet_until // _GRAIN_SECONDS + 1) * _GRAIN_SECONDS
            self.alarms.set(due_at, partial(self._let_through, stream))

    def _let_through(self, stream: RunStream) -> None:
        stream.is_held_back = False
        self._streamed(stream, stream.text)

    def _delta(self, stream: RunStream) -> None:
        text, sent = stream.text, stream.sent
        if text == sent:
            return
        if not text.startswith(sent):
            # The blank line is for clients that only ever append.
            piece, appended, marks = text, continuation(sent, text), {"replace": True}
        else:
            piece, appended, marks = text[len(sent) :], text[len(sent) :], {}
        stream.sent = text
        self._agent(stream, "assistant", {"text": text, "delta": appended, **marks})
        message = said(text, self._clock.now_ms())
        self._chat(stream, {"state": "delta", "deltaText": piece, "message": message, **marks})

    def _ended(self, event: events.RunEnded) -> None:
        key, outcome = event.session_key, event.outcome
        started = self._running.pop((key, event.run_id), None)
        if event.origin == "heartbeat":
            self.last_heartbeat = outcome
        if outcome.stopped is not None or (event.origin == "system" and not started):
            return  # The response tells of a `/stop`, and people do not see system events.
        stream = started or RunStream(key, event.run_id, event.origin == "heartbeat")
        if outcome.text and (outcome.model or outcome.status == "aborted"):
            stream.text = outcome.text
            self._delta(stream)
        stream.text = stream.sent = ""  # Nothing is left for the throttle to send.
        if started or outcome.model:
            end = outcomes.lifecycle_end(outcome)
            if outcome.status != "aborted":
                self._agent(stream, "lifecycle", end | {"phase": "finishing"})
            self._agent(stream, "lifecycle", end)
        self._chat(stream, outcomes.terminal(outcome), is_last=True)

    def _tool_started(self, event: events.ToolStarted) -> None:
        stream, call = self._stream_of(event.session_key, event.run_id), event.call
        self._delta(stream)
        names = {"name": call.name, "toolCallId": call.id}
        self._tool(stream, {"phase": "start", **names, "args": call.arguments})
        self._item(stream, names, "start", "running")

    def _tool_progressed(self, event: events.ToolProgressed) -> None:
        stream = self._stream_of(event.session_key, event.run_id)
        names = {"name": event.tool_name, "toolCallId": event.tool_call_id}
        amounts = {"done": event.done, "total": event.total}
        progress = {"text": event.text} | {key: n for key, n in amounts.items() if n is not None}
        shown = {"content": [{"type": "text", "text": event.text}]}
        self._tool(
            stream, {"phase": "update", **names, "partialResult": shown, "progress": progress}
        )
        self._item(stream, names | {"progressText": event.text}, "update", "running")

    def _tool_finished(self, event: events.ToolFinished) -> None:
        stream, result = self._stream_of(event.session_key, event.run_id), event.result
        names = {"name": result.tool_name, "toolCallId": result.tool_call_id}
        shown = {"content": [{"type": "text", "text": result.text[:MAX_TEXT_CHARS]}]}
        self._tool(
            stream, {"phase": "result", **names, "isError": result.is_error, "result": shown}
        )
        self._item(stream, names, "end", "failed" if result.is_error else "completed")

    def _item(self, stream: RunStream, names: Json, phase: str, status: str) -> None:
        item = {"itemId": f"tool:{names['toolCallId']}", "kind": "tool", "title": names["name"]}
        if phase != "update":
            item[f"{phase}edAt"] = self._clock.now_ms()
        self._agent(stream, "item", {**item, **names, "phase": phase, "status": status})

    def _tool(self, stream: RunStream, data: Json) -> None:
        key, payload = stream.run[0], self._agent_payload(stream, "tool", data)
        askers = {caller for caller in self._audience.of_runs(key) if caller.wants_tools}
        others = [caller for caller in self._audience.of_row(key) if caller not in askers]
        _send(askers, stream, "agent", payload, numbered=False)
        _send(others, stream, "session.tool", payload, numbered=False)

    def _compacting(self, event: events.CompactionStarted | events.CompactionEnded) -> None:
        run = (event.session_key, event.run_id)  # A summary in the background outlives its run.
        data: Json = {"phase": "start"}
        if isinstance(event, events.CompactionEnded):
            data = {"phase": "end", "willRetry": event.will_retry, "completed": not event.error}
        self._agent(self._running.get(run) or RunStream(*run), "compaction", data)

    def _agent(self, stream: RunStream, name: str, data: Json) -> None:
        payload = self._agent_payload(stream, name, data)
        _send(self._audience.of_runs(stream.run[0]), stream, "agent", payload)

    def _agent_payload(self, stream: RunStream, name: str, data: Json) -> Json:
        stream.seq += 1
        now = self._clock.now_ms()
        return {**stream.ids, "seq": stream.seq, "ts": now, "stream": name, "data": data}

    def _chat(self, stream: RunStream, fields: Json, is_last: bool = False) -> None:
        payload = {**stream.ids, "seq": stream.seq or 1, **fields}
        _send(self._audience.of_runs(stream.run[0]), stream, "chat", payload, is_last=is_last)


def _send(
    callers: Collection[Caller],
    stream: RunStream,
    name: str,
    payload: Json,
    *,
    numbered: bool = True,
    is_last: bool = False,
) -> None:
    if callers:
        event = Event(name, payload, None, numbered)
        for caller in callers:
            caller.tell_of_run(stream.run, event, is_last)
