"""A reply as it is put together from a stream's events."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.models.model import Completion
from turnkeeper.transcript.messages import Block, Text, Thinking, ToolCall, Usage

_OBJECT = msgspec.json.Decoder(dict[str, Any])

Ending = Literal["stop", "length", "filtered"]


class ErrorEvent(Exception):  # noqa: N818
    """The event that was just read is an error. The classifier reads this message, or else it."""


@dataclass(slots=True)
class Part:
    """One block of the reply."""

    kind: Literal["text", "thinking", "call"]
    pieces: list[str] = field(default_factory=list)
    """Its text, or its arguments as JSON."""
    signature: str = ""
    call_id: str = ""
    name: str = ""

    def block(self) -> Block | None:
        text = "".join(self.pieces)
        if self.kind == "text":
            return Text(text) if text else None
        if self.kind == "thinking":
            return Thinking(text, self.signature or None) if text or self.signature else None
        call_id = self.call_id or f"call_{uuid.uuid4().hex[:24]}"
        try:
            arguments = jsontext.decode(text.strip().encode() or b"{}", _OBJECT)
        except msgspec.DecodeError:
            return ToolCall(call_id, self.name, {}, malformed_arguments=text)
        return ToolCall(call_id, self.name, arguments)


class Reply:
    __slots__ = ("closed", "ending", "fresh_text", "id", "parts", "usage")

    def __init__(self) -> None:
        self.parts: dict[object, Part] = {}
        """In order of arrival, under whatever the API tells them apart by."""
        self.fresh_text: list[str] = []
        """Visible text that the caller has not been given yet."""
        self.usage = Usage()
        self.id: str | None = None
        self.ending: Ending | None = None
        """Why the model stopped. A stream that never says has been cut short."""
        self.closed = False
        """Whether the stream's last event has come."""

    def part(self, key: object, kind: Literal["text", "thinking", "call"]) -> Part:
        if (part := self.parts.get(key)) is None:
            part = self.parts[key] = Part(kind)
        return part

    def say(self, key: object, text: str) -> None:
        self.part(key, "text").pieces.append(text)
        self.fresh_text.append(text)

    def close(self) -> None:
        self.closed = True
        self.ending = self.ending or "stop"

    def completion(self) -> Completion:
        content = tuple(filter(None, [part.block() for part in self.parts.values()]))
        if self.ending in ("length", "filtered"):
            return Completion(content, "length", self.usage, self.id)
        calls_tools = any(part.kind == "call" for part in self.parts.values())
        return Completion(content, "toolUse" if calls_tools else "stop", self.usage, self.id)
