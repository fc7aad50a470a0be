"""What a caller is shown. An end user sees what was said, and nothing of how the gateway works.

Every answer, refusal and event passes its caller's `View` before it is encoded. For an end user,
an event or a field that is not named here is left out, so a new one stays the operator's until it
is added.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper.protocol.events import EVENTS, Event
from turnkeeper.protocol.frames import Failure
from turnkeeper.protocol.messages import Json
from turnkeeper.runs.waits import Wait
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.sql.deliveries import apology
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import is_note
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Image,
    Text,
    ToolCall,
    UserMessage,
)
from turnkeeper.transcript.recall import Hit

END_USER_EVENTS = (
    "chat",
    "run.parked",
    "session.message",
    "sessions.changed",
    "wait",
    "tick",
    "shutdown",
)

_OF_ANSWERS = """wait waits nextAfter runs trees
    ok aborted runIds abortedRunId subscribed unavailableReason results place count
    totalCount limitApplied offset nextOffset hasMore totalMessages inFlightRun reason ts"""
_OF_RUNS = """runId seq state status phase deltaText replace notice answeredBy stopReason errorKind
    startedAt endedAt parked untilMs"""
_OF_MESSAGES = """message messages messageId role content type text data mimeType omitted bytes
    timestamp sender id name command __openclaw recordTimestampMs kind idempotencyKey truncated
    replaces"""
_OF_SESSIONS = """key sessionKey sessionId agentId session sessions sessionInfo updatedAt archived
    hasActiveRun activeRunIds derivedTitle lastMessagePreview compacted title pinned paused
    deleted"""
END_USER_FIELDS = frozenset(f"{_OF_ANSWERS} {_OF_RUNS} {_OF_MESSAGES} {_OF_SESSIONS}".split())

_OF_WAITS = "id kind approver sessionKey runId callId tool arguments createdAt expiresAt status"
_OF_TOOLS = ("itemId", "kind", "name", "toolCallId", "phase", "status", "progressText")

_BLOCKS = (Text, Image, Document)
_BLOCK_TYPES = tuple(block.__struct_config__.tag for block in _BLOCKS)


class View:
    """The operator's view, which hides nothing."""

    events: tuple[str, ...] = EVENTS
    hides_entries = False
    shows_tool_data = True
    """Whether the caller sees the arguments and the results of the tools that they see."""

    def shows(self, entry: Entry) -> bool:
        """Whether the caller may see any of an entry that the history has."""
        return True

    def shows_block(self, block: Block) -> bool:
        return True

    def shows_hit(self, hit: Hit) -> bool:
        return True

    def title(self, row: Row) -> str | None:
        """The name that a session has been given, if the caller may know it."""
        return row.title or row.label or row.display_name or row.subject

    def payload(self, payload: object) -> object:
        """What the caller is shown of a method's answer."""
        return payload

    def event(self, event: Event) -> Event | None:
        """What the caller is shown of an event; `None` for nothing."""
        return event

    def failure(self, failure: Failure) -> Failure:
        """What the caller is shown of a refusal."""
        return failure

    def cause(self, text: str, error_kind: str | None) -> str:
        """What the caller is told of why a run failed."""
        return text


class EndUserView(View):
    """No tool calls or results, thinking, staff notes, models, costs, paths, routes or metadata."""

    hides_entries = True
    shows_tool_data = False

    def __init__(self, shows_tools: bool) -> None:
        """`shows_tools` adds the names and the progress of tools."""
        self._shows_tools = shows_tools
        self.events = (*END_USER_EVENTS, "agent") if shows_tools else END_USER_EVENTS

    def shows(self, entry: Entry) -> bool:
        match message := entry.message:
            case UserMessage():
                return True
            case AssistantMessage() if not is_note(entry):
                return any(map(self.shows_block, message.blocks))
        return entry.type == "compaction"

    def shows_block(self, block: Block) -> bool:
        return isinstance(block, _BLOCKS) or (self._shows_tools and isinstance(block, ToolCall))

    def shows_hit(self, hit: Hit) -> bool:
        return hit.role in ("user", "assistant")

    def title(self, row: Row) -> str | None:
        return row.title  # A label is the staff's.

    def payload(self, payload: object) -> object:
        fields = payload if isinstance(payload, dict) else msgspec.to_builtins(payload)
        return self._allowed(fields) | self._apology(fields)

    def event(self, event: Event) -> Event | None:
        if event.name not in self.events or (event.entry and not self.shows(event.entry)):
            return None
        payload = _tool_progress(event) if event.name == "agent" else self.payload(event.payload)
        return Event(event.name, payload, event.entry, event.numbered) if payload else None

    def failure(self, failure: Failure) -> Failure:
        if failure.code == "INVALID_REQUEST" or "quota" in (failure.details or ()):
            return failure
        return replace(failure, message=apology((failure.details or {}).get("kind")))

    def cause(self, text: str, error_kind: str | None) -> str:
        """An apology, because the real cause may quote a provider or a path."""
        return apology(error_kind)

    def _apology(self, payload: Json) -> Json:
        """The fields that stand in for the cause of a run's failure, if `payload` has one."""
        text = self.cause("", payload.get("errorKind"))
        fields: Json = {name: text for name in ("error", "errorMessage") if name in payload}
        if payload.get("state") == "error":
            fields["message"] = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return fields

    def _allowed(self, value: Any) -> Any:
        """`value` with only the fields and the content blocks that end users may see."""
        if isinstance(value, dict):
            return {
                name: self._allowed(it) for name, it in value.items() if name in END_USER_FIELDS
            }
        if isinstance(value, list | tuple):
            return [self._allowed(each) for each in value if not self._is_hidden_block(each)]
        if isinstance(value, Wait):  # Its user must see all that they are asked to approve.
            fields = msgspec.to_builtins(value)
            return {name: fields[name] for name in _OF_WAITS.split()}
        if isinstance(value, msgspec.Struct):
            return self._allowed(msgspec.to_builtins(value))
        if isinstance(value, msgspec.Raw):
            raise TypeError("Encoded JSON cannot be filtered, so an end user must not be sent it.")
        return value

    def _is_hidden_block(self, item: object) -> bool:
        if not isinstance(item, dict) or "role" in item:
            return False
        kind = item.get("type", "text")
        return kind not in _BLOCK_TYPES and not (self._shows_tools and kind == "toolCall")


def _tool_progress(event: Event) -> Json | None:
    """Of an `agent` event, only a tool's name, status and progress."""
    payload = event.payload
    if not isinstance(payload, dict) or payload["stream"] != "item":
        return None
    ids = {name: payload[name] for name in ("runId", "sessionKey", "seq", "ts", "stream")}
    return ids | {"data": {name: it for name, it in payload["data"].items() if name in _OF_TOOLS}}
