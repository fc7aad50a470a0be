"""The lines of a transcript."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.transcript.markup import blocks_without_markup
from turnkeeper.transcript.memo import cached_property
from turnkeeper.transcript.messages import (
    GATEWAY_PROVIDER,
    AssistantMessage,
    Block,
    Message,
    Text,
    Thinking,
    UserMessage,
)
from turnkeeper.transcript.silence import is_silence

VERSION = 3
MAX_LINE_BYTES = 64 * 1024 * 1024
REFUSALS = ("refused", "filtered")
"""The stop reasons of a reply that was ended for its content."""
_COMPACTED = "Our conversation so far, summarised to save room:"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Header(msgspec.Struct, frozen=True, tag="session", rename="camel", omit_defaults=True):
    """The first line."""

    version: int = 1
    id: str = ""
    timestamp: str = ""
    cwd: str | None = None
    parent_session: str | None = None
    """The path of the transcript that this one was forked or rotated from."""


class Entry(msgspec.Struct, frozen=True, dict=True, rename="camel", omit_defaults=True):
    """One line of a transcript after its header, such as a message or a compaction.

    `type` says which of the optional fields it uses.
    """

    type: str
    id: str = ""
    parent_id: str | UnsetType | None = UNSET
    """`None` at the root. Unset means "after the leaf", and is filled in by an append."""
    timestamp: str = ""
    run_id: str | None = None
    # message
    message: Message | None = None
    replaces: str | None = None
    """The message that an edit or a regenerate withdrew for this one, with all that followed it."""
    # compaction, branch_summary
    summary: str | None = None
    first_kept_entry_id: str | None = None
    first_kept_entry_index: int | None = None
    tokens_before: int | None = None
    from_hook: bool | None = None
    from_id: str | None = None
    details: Any = None
    # custom, custom_message
    custom_type: str | None = None
    data: Any = None
    content: str | tuple[Block, ...] | None = None
    display: bool | None = None
    # leaf
    target_id: str | None = None
    append_parent_id: str | UnsetType | None = UNSET
    append_mode: str | None = None
    stopped: bool = False
    """On a user's message: its run was aborted before it began."""

    @cached_property
    def line(self) -> bytes:
        """The entry as it is stored, with the fields that we do not know, and no newline."""
        return jsontext.encode(self)

    def stored_as(self, line: bytes) -> "Entry":
        """Remember the `line` that it was read from, so that a copy keeps unknown fields."""
        self.__dict__["line"] = line
        return self

    @cached_property
    def without_thinking(self) -> "Entry | None":
        """`None` if it has none."""
        blocks = self.message.blocks if self.message else ()
        said = tuple(block for block in blocks if not isinstance(block, Thinking))
        if self.message is None or len(said) == len(blocks):
            return None
        return replace(self, message=replace(self.message, content=said))

    @cached_property
    def for_model(self) -> Message | None:
        """What this entry adds to a request, if anything."""
        if self.type == "message":
            return _for_model(self.message)
        if self.type == "custom_message" and self.content:
            return UserMessage(self.content)
        if self.type == "branch_summary" and self.summary:
            return _summary("We left another branch of this conversation. In short:", self.summary)
        if self.type == "compaction" and self.summary:
            return _summary(_COMPACTED, self.summary)
        return None


def iso_time(epoch_ms: int) -> str:
    """As JavaScript writes it: `2027-01-01T23:07:15.780Z`."""
    return f"{_iso_second(epoch_ms // 1000)}.{epoch_ms % 1000:03}Z"


@lru_cache(maxsize=2)  # Every append and every lock is dated.
def _iso_second(epoch_seconds: int) -> str:
    return (_EPOCH + timedelta(seconds=epoch_seconds)).isoformat()[:-6]


def epoch_ms(iso: str) -> int | None:
    try:
        return round(datetime.fromisoformat(iso).timestamp() * 1000)
    except ValueError:
        return None


def is_summary(message: Message) -> bool:
    """Whether this is the message that stands for a compaction."""
    return type(message) is UserMessage and message.text.startswith(_COMPACTED)


def as_said(message: AssistantMessage) -> AssistantMessage:
    """The message without markup, which people should not read and models would imitate."""
    blocks = message.blocks
    said = blocks_without_markup(blocks)
    return message if said is blocks else replace(message, content=tuple(said))


def _summary(lead_in: str, summary: str) -> UserMessage:
    return UserMessage(f"{lead_in}\n\n<summary>\n{summary}\n</summary>")


def _for_model(message: Message | None) -> Message | None:
    match message:
        case UserMessage(in_group=True, sender=sender) if sender:
            # One line, so that a display name cannot pose as another speaker's turn.
            speaker = " ".join((sender.name or sender.id).split())
            return replace(message, content=(Text(f"{speaker}: "), *message.blocks))
        case UserMessage() if _is_blank(message):
            return None
        case AssistantMessage() if message.failed or message.provider == GATEWAY_PROVIDER:
            return None
        case AssistantMessage() if message.stop_reason in REFUSALS:
            return None
        case AssistantMessage():
            says_nothing = not message.text.strip() or is_silence(message.text)
            return None if says_nothing and not message.tool_calls else as_said(message)
    return message


def _is_blank(message: UserMessage) -> bool:
    return all(isinstance(block, Text) and not block.text.strip() for block in message.blocks)
