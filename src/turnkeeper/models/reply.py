"""A reply as it is put together from a stream's events."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.models.model import Completion, StopReason
from turnkeeper.transcript.messages import Block, Text, Thinking, ToolCall, Usage

_OBJECT = msgspec.json.Decoder(dict[str, Any])


class ErrorEvent(Exception):  # noqa: N818
    """The event that was just read is an error. The classifier reads this message, or else it."""


@dataclass(slots=True)
class Part:
    """One block of the reply."""

    kind: Literal["text", "thinking", "call"]
    pieces: list[str] = field(default_factory=list)
    """Its text, or its arguments as JSON."""
    signature: str = ""
    """Opaque state that the provider wants back with the block."""
    details: list[dict[str, Any]] = field(default_factory=list)
    """Opaque state that comes in pieces. Its JSON becomes the signature."""
    call_id: str = ""
    name: str = ""

    def block(self, bound_to: int | None) -> Block | None:
        """The finished block, or `None` if it holds nothing."""
        text = "".join(self.pieces)
        signature = jsontext.encode(self.details).decode() if self.details else self.signature
        if self.kind == "text":
            return Text(text, signature or None) if text else None
        if self.kind == "thinking":
            return Thinking(text, signature or None, bound_to) if text or signature else None
        call_id = self.call_id or f"call_{uuid.uuid4().hex[:24]}"
        call = ToolCall(call_id, self.name, {}, thought_signature=signature or None)
        try:
            return replace(call, arguments=jsontext.decode(text.strip().encode() or b"{}", _OBJECT))
        except msgspec.DecodeError:
            return replace(call, malformed_arguments=text)


class Reply:
    """What a dialect has read of one stream so far."""

    __slots__ = ("closed", "ending", "fresh_text", "id", "is_refusal", "parts", "usage")

    def __init__(self) -> None:
        self.parts: dict[object, Part] = {}
        """In order of arrival, under whatever the API tells them apart by."""
        self.fresh_text: list[str] = []
        """Visible text that the caller has not been given yet."""
        self.usage = Usage()
        self.id: str | None = None
        self.ending: StopReason | None = None
        """Why the model stopped. A stream that never says has been cut short."""
        self.is_refusal = False
        """Whether the text came marked as the model's refusal."""
        self.closed = False
        """Whether the stream's last event has come."""

    def part(self, key: object, kind: Literal["text", "thinking", "call"]) -> Part:
        """The part under `key`, which is added if it is new."""
        if (part := self.parts.get(key)) is None:
            part = self.parts[key] = Part(kind)
        return part

    def say(self, key: object, text: str) -> None:
        """Add visible text to the part under `key`."""
        self.part(key, "text").pieces.append(text)
        self.fresh_text.append(text)

    def close(self) -> None:
        """Note that the stream's last event has come."""
        self.closed = True
        self.ending = self.ending or "stop"

    def completion(self, bound_to: int | None) -> Completion:
        """The finished reply. `bound_to` is the checksum of the request, for its thinking."""
        content = tuple(filter(None, [part.block(bound_to) for part in self.parts.values()]))
        reason = self.ending or "interrupted"
        if reason == "stop" and self.is_refusal:
            reason = "refused"
        elif reason == "stop" and any(part.kind == "call" for part in self.parts.values()):
            reason = "toolUse"
        return Completion(content, reason, self.usage, self.id)
