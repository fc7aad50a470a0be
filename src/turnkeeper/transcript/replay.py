"""From stored entries to messages that a provider accepts. The entries are never changed."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    GATEWAY_PROVIDER,
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.silence import is_silence

UNKNOWN_OUTCOME = (
    "The outcome of this call is unknown: the turn was interrupted before a result was stored. "
    "It may have taken effect, so do not repeat it unless you are asked to."
)
_FLUSH_STUB_ENDING = "OpenClaw runtime event."


def replay(entries: Sequence[Entry]) -> tuple[list[Message], list[str]]:
    """The messages of `entries`, and beside each the id of the entry that it came from.

    Every tool call is followed at once by exactly one result, and no result stands alone.
    """
    messages: list[Message] = []
    ids: list[str] = []
    unanswered: dict[str, list[int]] = {}  # Call id: where its stand-in results are.
    for entry in entries:
        message = entry.for_model
        if message is None or entry.type == "compaction":
            if (length := _without_housekeeping(messages, entry.message)) < len(messages):
                del messages[length:], ids[length:]
                unanswered.clear()
        elif type(message) is ToolResultMessage:
            if places := unanswered.get(message.tool_call_id):
                place = places.pop(0)
                messages[place], ids[place] = message, entry.id
        elif type(message) is AssistantMessage:
            if messages and type(last := messages[-1]) is AssistantMessage:
                messages[-1] = replace(message, content=(*last.blocks, *message.blocks))
            else:
                messages.append(message)
                ids.append(entry.id)
            if message.tool_calls:
                unanswered.update({call.id: [] for call in message.tool_calls})
                for call in message.tool_calls:
                    unanswered[call.id].append(len(messages))
                    messages.append(_unknown_outcome(call))
                    ids.append(entry.id)
        else:
            messages.append(message)
            ids.append(entry.id)
    return messages, ids


def _unknown_outcome(call: ToolCall) -> ToolResultMessage:
    return ToolResultMessage((Text(UNKNOWN_OUTCOME),), call.id, call.name, is_error=True)


def _without_housekeeping(messages: list[Message], hidden: Message | None) -> int:
    """How many messages stay, when `hidden` ends a command or a memory flush of OpenClaw's."""
    if not isinstance(hidden, AssistantMessage):
        return len(messages)
    start = next(
        (at for at in reversed(range(len(messages))) if isinstance(messages[at], UserMessage)), None
    )
    if start is None:
        return len(messages)
    opening = messages[start]
    assert isinstance(opening, UserMessage)
    is_command = (
        hidden.provider == GATEWAY_PROVIDER
        and start == len(messages) - 1
        and opening.text.startswith("/")
    )
    is_flush = (
        opening.idempotency_key is None
        and opening.text.endswith(_FLUSH_STUB_ENDING)
        and is_silence(hidden.text)
    )
    return start if is_command or is_flush else len(messages)
