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
    opening, start = None, 0  # The latest user's entry, and where its message is.
    for entry in entries:
        message = entry.for_model
        if message is None or entry.type == "compaction":
            if opening and _ends_housekeeping(opening, entry, len(messages) - start):
                del messages[start:], ids[start:]
                opening, unanswered = None, {}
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
            opening, start = entry, len(messages)
            messages.append(message)
            ids.append(entry.id)
    return messages, ids


def _unknown_outcome(call: ToolCall) -> ToolResultMessage:
    return ToolResultMessage((Text(UNKNOWN_OUTCOME),), call.id, call.name, is_error=True)


def _ends_housekeeping(opening: Entry, closing: Entry, steps: int) -> bool:
    """Whether these begin and end a slash command or a memory flush that OpenClaw stored."""
    asked, answered = opening.message, closing.message
    if opening.run_id or not (
        isinstance(asked, UserMessage) and isinstance(answered, AssistantMessage)
    ):
        return False
    if answered.provider == GATEWAY_PROVIDER:
        return steps == 1 and asked.text.startswith("/")
    is_stub = asked.idempotency_key is None and asked.text.endswith(_FLUSH_STUB_ENDING)
    return is_stub and is_silence(answered.text)
