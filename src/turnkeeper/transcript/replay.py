"""From stored entries to messages that a provider accepts. The entries are never changed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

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


class Replay(NamedTuple):
    """The messages of some entries. Later entries make a new one, with no second look at these.

    Every tool call is followed at once by exactly one result, and no result stands alone.
    """

    messages: Sequence[Message] = ()
    ids: Sequence[str] = ()
    """Beside each message, the id of the entry that it came from."""
    unanswered: Mapping[str, Sequence[int]] = {}
    """By call id, where its stand-in results are."""
    opening: Entry | None = None
    """The latest user's entry."""
    start: int = 0
    """Where its message is."""
    tools_called: frozenset[str] = frozenset()

    def extended(self, entries: Iterable[Entry]) -> "Replay":
        messages, ids, unanswered = [*self.messages], [*self.ids], {**self.unanswered}
        opening, start, called = self.opening, self.start, self.tools_called
        for entry in entries:
            message = entry.for_model
            if message is None or entry.type == "compaction":
                if opening and _ends_housekeeping(opening, entry, len(messages) - start):
                    del messages[start:], ids[start:]
                    opening, unanswered = None, {}
            elif type(message) is ToolResultMessage:
                if not message.is_error and message.tool_name not in called:
                    called |= {message.tool_name}
                if places := unanswered.pop(message.tool_call_id, None):
                    messages[places[0]], ids[places[0]] = message, entry.id
                    if places[1:]:
                        unanswered[message.tool_call_id] = places[1:]
            elif type(message) is AssistantMessage:
                if messages and type(last := messages[-1]) is AssistantMessage:
                    messages[-1] = replace(message, content=(*last.blocks, *message.blocks))
                else:
                    messages.append(message)
                    ids.append(entry.id)
                if message.tool_calls:
                    unanswered.update({call.id: () for call in message.tool_calls})
                    for call in message.tool_calls:
                        unanswered[call.id] = (*unanswered[call.id], len(messages))
                        messages.append(_unknown_outcome(call))
                        ids.append(entry.id)
            else:
                opening, start = entry, len(messages)
                messages.append(message)
                ids.append(entry.id)
        return Replay(messages, ids, unanswered, opening, start, called)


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
