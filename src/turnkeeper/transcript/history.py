"""What people are shown of a branch."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from turnkeeper.transcript.entries import Entry, as_said
from turnkeeper.transcript.messages import GATEWAY_PROVIDER, AssistantMessage, Message
from turnkeeper.transcript.silence import is_silence


class History(msgspec.Struct, frozen=True):
    """One page of a session's messages and compactions, oldest first."""

    entries: Sequence[Entry] = ()
    has_more: bool = False
    """Whether there are older ones."""
    total: int | None = 0
    """`None` when the page was read without counting the rest of the transcript."""

    @property
    def messages(self) -> list[Message]:
        """The entries' messages, without the markup that a model may have written."""
        stored = [entry.message for entry in self.entries if entry.message]
        return [as_said(each) if isinstance(each, AssistantMessage) else each for each in stored]


PastReason = Literal["reset", "restore", "navigate", "compact"]


class Past(msgspec.Struct, frozen=True, rename="camel"):
    """A conversation that a session has left, or the part of one that its history no longer has."""

    id: str
    reason: PastReason
    """Why it was left. `restore` is any return to an earlier transcript or checkpoint, and
    `compact` is a rotation or a trim."""
    ended_at: int
    """The time of its last message, in epoch milliseconds."""
    messages: int
    preview: str
    """The start of its first message that nothing newer has."""


class Location(msgspec.Struct, frozen=True):
    """Where a message is, as `Session.history` takes it."""

    past_id: str | None
    """`None` for the current conversation."""
    offset: int
    """How many messages come after it there."""


def is_note(entry: Entry) -> bool:
    """Whether it is a staff note, which no model is sent and no end user sees."""
    message = entry.message
    return isinstance(message, AssistantMessage) and message.provider == GATEWAY_PROVIDER


def is_shown(entry: Entry) -> bool:
    if isinstance(message := entry.message, AssistantMessage):
        if not message.content and message.stop_reason != "error":
            return False
        return bool(message.tool_calls) or not is_silence(message.text)
    if entry.type == "custom_message":
        return bool(entry.display)
    return message is not None or entry.type == "compaction"
