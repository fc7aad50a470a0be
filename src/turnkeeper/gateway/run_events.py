"""From the runtime's events to `chat` and `agent` events. Each is encoded once."""

from collections import deque
from collections.abc import Collection

import trio

from turnkeeper.clock import Clock
from turnkeeper.gateway.subscriptions import Audience, Client, RunKey
from turnkeeper.protocol import frames, outcomes
from turnkeeper.protocol.messages import MAX_TEXT_CHARS, Json, said, said_by_gateway
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.services import events
from turnkeeper.sessions.keys import agent_of
from turnkeeper.turn.progress import continuation

DELTA_SECONDS = 0.15
_LONG_CHARS = 100_000
_GRAIN_SECONDS = 0.01  # Deltas that fall due this close together share a wake-up.


class _Telling:
    """What clients have been told of one run."""

    __slots__ = ("ids", "is_due", "quiet_until", "run", "seq", "text", "told")

    def __init__(self, key: str, run_id: str, is_heartbeat: bool = False) -> None:
        self.run = (key, run_id)
        self.ids: Json = {
            "runId": run_id,
            "sessionKey": key,
            "agentId": agent_of(key),
            "isHeartbeat": is_heartbeat,
        }
        self.seq = 0
        self.text = self.told = ""
        self.is_due = False
        self.quiet_until = float("-inf")


class Relay:
    def __init__(self, audience: Audience, clock: Clock) -> None:
        self._audience, self._clock = audience, clock
        self._running: dict[RunKey, _Telling] = {}
        self._cooling: deque[_Telling] = deque()
        self._flusher = trio.lowlevel.ParkingLot()
        self.last_heartbeat: Outcome | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.TextStreamed():
                self._streamed(self._telling(event.session_key, event.run_id), event.text)
            case events.RunStarted():
                self._started(event)
            case events.RunEnded():
                self._ended(event)
            case events.ToolStarted():
                self._tool_started(event)
            case events.ToolFinished():
                self._tool_finished(event)
            case events.FellBack():
                data = {
                    "phase": "fallback_step",
                    "fallbackStepFromModel": event.from_model,
                    "fallbackStepFromFailureReason": event.kind,
                    "fallbackStepFromFailureDetail": event.reason,
                }
                self._agent(self._telling(event.session_key, event.run_id), "lifecycle", data)
            case events.CompactionStarted() | events.CompactionEnded() if event.reason != "manual":
                self._compacting(event)
            case events.Notice():
                run_id = f"notice-{self._clock.new_id()}"
                # Terminal UIs show a `command` message as a line of the system's.
                message = said_by_gateway(event.text, self._clock.now_ms()) | {"command": True}
                self.aside(event.session_key, run_id, {"message": message, "notice": True})

    def aside(self, key: str, run_id: str, fields: Json) -> None:
        """Put a message in the chat that answers no run."""
        self._chat(_Telling(key, run_id), {"state": "final", **fields})

    def ending(self, key: str, run_id: str, outcome: Outcome) -> bytes:
        """A finished run's last event, once more."""
        payload = {**_Telling(key, run_id).ids, "seq": 1, **outcomes.terminal(outcome)}
        return frames.event("chat", payload)

    async def flush_deltas(self) -> None:
        """Send what the throttle held back, for as long as the gateway serves."""
        while True:
            if not self._cooling:
                await self._flusher.park()
            await trio.sleep(
                max(self._cooling[0].quiet_until - trio.current_time(), _GRAIN_SECONDS)
            )
            now = trio.current_time()
            while self._cooling and self._cooling[0].quiet_until <= now:
                telling = self._cooling.popleft()
                telling.is_due = False
                self._streamed(telling, telling.text)

    def _telling(self, key: str, run_id: str) -> _Telling:
        """A run may have begun before the gateway did."""
        telling = self._running.get((key, run_id))
        return telling or self._running.setdefault((key, run_id), _Telling(key, run_id))

    def _started(self, event: events.RunStarted) -> None:
        telling = self._telling(event.session_key, event.run_id)
        telling.ids["isHeartbeat"] = event.origin == "heartbeat"
        telling.ids["sessionId"] = event.session_id
        self._agent(telling, "lifecycle", {"phase": "start", "startedAt": self._clock.now_ms()})

    def _streamed(self, telling: _Telling, text: str) -> None:
        telling.text = text
        # After a retry the text starts again, and is no news until it differs.
        is_news = not telling.is_due and not telling.told.startswith(text)
        # Each delta repeats the whole text, so those of a very long reply come ever more seldom.
        if is_news and not _LONG_CHARS < len(telling.told) <= len(text) < 1.1 * len(telling.told):
            self._delta(telling)
            telling.is_due, telling.quiet_until = True, trio.current_time() + DELTA_SECONDS
            self._cooling.append(telling)
            self._flusher.unpark()

    def _delta(self, telling: _Telling) -> None:
        text, told = telling.text, telling.told
        if text == told:
            return
        if not text.startswith(told):
            # The blank line is for clients that only ever append.
            piece, appended, marks = text, continuation(told, text), {"replace": True}
        else:
            piece, appended, marks = text[len(told) :], text[len(told) :], {}
        telling.told = text
        self._agent(telling, "assistant", {"text": text, "delta": appended, **marks})
        message = said(text, self._clock.now_ms())
        self._chat(telling, {"state": "delta", "deltaText": piece, "message": message, **marks})

    def _ended(self, event: events.RunEnded) -> None:
        key, outcome = event.session_key, event.outcome
        started = self._running.pop((key, event.run_id), None)
        if event.origin == "heartbeat":
            self.last_heartbeat = outcome
        if outcome.stopped is not None or (event.origin == "system" and not started):
            return  # The response tells of a `/stop`, and people do not see system events.
        telling = started or _Telling(key, event.run_id, event.origin == "heartbeat")
        if outcome.text and (outcome.model or outcome.status == "aborted"):
            telling.text = outcome.text
            self._delta(telling)
        telling.text = telling.told = ""  # Nothing is left for the throttle to send.
        if started or outcome.model:
            end = outcomes.lifecycle_end(outcome)
            if outcome.status != "aborted":
                self._agent(telling, "lifecycle", end | {"phase": "finishing"})
            self._agent(telling, "lifecycle", end)
        self._chat(telling, outcomes.terminal(outcome), is_last=True)

    def _tool_started(self, event: events.ToolStarted) -> None:
        telling, call = self._telling(event.session_key, event.run_id), event.call
        self._delta(telling)
        names = {"name": call.name, "toolCallId": call.id}
        self._tool(telling, {"phase": "start", **names, "args": call.arguments})
        self._item(telling, names, "start", "running")

    def _tool_finished(self, event: events.ToolFinished) -> None:
        telling, result = self._telling(event.session_key, event.run_id), event.result
        names = {"name": result.tool_name, "toolCallId": result.tool_call_id}
        shown = {"content": [{"type": "text", "text": result.text[:MAX_TEXT_CHARS]}]}
        self._tool(
            telling, {"phase": "result", **names, "isError": result.is_error, "result": shown}
        )
        self._item(telling, names, "end", "failed" if result.is_error else "completed")

    def _item(self, telling: _Telling, names: Json, phase: str, status: str) -> None:
        item = {"itemId": f"tool:{names['toolCallId']}", "kind": "tool", "title": names["name"]}
        item[f"{phase}edAt"] = self._clock.now_ms()
        self._agent(telling, "item", {**item, **names, "phase": phase, "status": status})

    def _tool(self, telling: _Telling, data: Json) -> None:
        key, payload = telling.run[0], self._agent_payload(telling, "tool", data)
        askers = {client for client in self._audience.of_runs(key) if client.wants_tools}
        others = [client for client in self._audience.of_row(key) if client not in askers]
        _send(askers, telling, "agent", payload, numbered=False)
        _send(others, telling, "session.tool", payload, numbered=False)

    def _compacting(self, event: events.CompactionStarted | events.CompactionEnded) -> None:
        run = (event.session_key, event.run_id)  # A summary in the background outlives its run.
        data: Json = {"phase": "start"}
        if isinstance(event, events.CompactionEnded):
            data = {"phase": "end", "willRetry": event.will_retry, "completed": not event.error}
        self._agent(self._running.get(run) or _Telling(*run), "compaction", data)

    def _agent(self, telling: _Telling, stream: str, data: Json) -> None:
        payload = self._agent_payload(telling, stream, data)
        _send(self._audience.of_runs(telling.run[0]), telling, "agent", payload)

    def _agent_payload(self, telling: _Telling, stream: str, data: Json) -> Json:
        telling.seq += 1
        now = self._clock.now_ms()
        return {**telling.ids, "seq": telling.seq, "ts": now, "stream": stream, "data": data}

    def _chat(self, telling: _Telling, fields: Json, is_last: bool = False) -> None:
        payload = {**telling.ids, "seq": telling.seq or 1, **fields}
        _send(self._audience.of_runs(telling.run[0]), telling, "chat", payload, is_last=is_last)


def _send(
    clients: Collection[Client],
    telling: _Telling,
    name: str,
    payload: Json,
    *,
    numbered: bool = True,
    is_last: bool = False,
) -> None:
    if clients:
        event = frames.event(name, payload)
        for client in clients:
            client.tell_of_run(telling.run, event, numbered, is_last)
