"""From stored entries to messages that a provider accepts. The entries are never changed.

A call with no stored result gets a stand-in, which says whether the call can have started. A turn
runs a message's calls in groups: a call, and those after it that are marked `with_previous`. A
group starts only once every result of the group before it is stored. So only the first group that
lacks a result is in doubt. OpenClaw may run all calls at once, so all of its calls are.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.transcript.background import is_announcement, is_quiet_heartbeat
from turnkeeper.transcript.entries import REFUSALS, Entry
from turnkeeper.transcript.messages import (
    GATEWAY_PROVIDER,
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.refusals import (
    EARLIER_MESSAGES,
    FILTERED,
    without_earlier,
    without_newest,
)
from turnkeeper.transcript.silence import is_silence
from turnkeeper.transcript.stand_ins import (
    ANNOUNCED,
    NOT_STARTED,
    SPOKE_FIRST,
    STOPPED,
    UNKNOWN_OUTCOME,
)

_FLUSH_STUB_ENDING = "OpenClaw runtime event."


class Replay(NamedTuple):
    """The messages of some entries. Later entries make a new one, with no second look at these.

    Every tool call is followed at once by exactly one result, and no result stands alone. A
    heartbeat that ended with nothing to say is left out whole.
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
    own_end: int = 0
    """Where the messages of runs end. Other programs appended the rest, perhaps in mid-request."""

    def extended(self, entries: Iterable[Entry]) -> "Replay":
        messages, ids, unanswered = [*self.messages], [*self.ids], {**self.unanswered}
        opening, start, called = self.opening, self.start, self.tools_called
        own_end = self.own_end
        for entry in entries:
            message, stored = entry.for_model, entry.message
            if entry.type == "branch_summary":  # Their results may be on the branch that was left.
                _doubt_all(messages, unanswered)
            elif type(stored) is AssistantMessage:
                sent = own_end if entry.run_id else len(messages)
                if EARLIER_MESSAGES in stored.left_out:
                    messages[:sent] = without_earlier(messages[:sent])
                if stored.stop_reason in REFUSALS or stored.error_type == FILTERED:
                    messages[:sent] = without_newest(messages[:sent])
                if opening and is_quiet_heartbeat(opening, entry):
                    del messages[start:], ids[start:]
                    opening, unanswered = None, {}
                    continue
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
                    if unanswered:
                        _doubt_next_group(messages, places[0])
            elif type(message) is AssistantMessage:
                if is_announcement(entry):  # It answers nothing, and may open the conversation.
                    messages.append(UserMessage(ANNOUNCED))
                    ids.append(entry.id)
                elif message.is_said and not messages:
                    messages.append(UserMessage(SPOKE_FIRST))
                    ids.append(entry.id)
                if messages and type(last := messages[-1]) is AssistantMessage:
                    messages[-1] = _merged(last, message)
                else:
                    messages.append(message)
                    ids.append(entry.id)
                if message.tool_calls:
                    unanswered.update({call.id: () for call in message.tool_calls})
                    stand_in = NOT_STARTED if entry.run_id else UNKNOWN_OUTCOME
                    for call in message.tool_calls:
                        unanswered[call.id] = (*unanswered[call.id], len(messages))
                        messages.append(_stand_in(call, stand_in))
                        ids.append(entry.id)
                    _doubt_next_group(messages, len(messages) - 1)
            else:
                opening, start = entry, len(messages)
                messages.append(message)
                ids.append(entry.id)
            if _is_stopped(entry) and messages and type(messages[-1]) is not AssistantMessage:
                messages.append(UserMessage(STOPPED))
                ids.append(entry.id)
            if entry.run_id:
                own_end = len(messages)
        return Replay(messages, ids, unanswered, opening, start, called, own_end)


def _merged(first: AssistantMessage, second: AssistantMessage) -> AssistantMessage:
    """Providers want the roles to alternate. A colleague's message is a paragraph of its own."""
    blocks = second.blocks
    if second.is_said:
        blocks = (Text(f"\n\n{second.text}"),)
    return replace(second, content=(*first.blocks, *blocks))


def _stand_in(call: ToolCall, text: str) -> ToolResultMessage:
    return ToolResultMessage(text, call.id, call.name, is_error=True)


def _doubt_all(messages: list[Message], unanswered: Mapping[str, Sequence[int]]) -> None:
    for place in chain.from_iterable(unanswered.values()):
        if messages[place].content == NOT_STARTED:
            messages[place] = replace(messages[place], content=UNKNOWN_OUTCOME)


def _doubt_next_group(messages: list[Message], place: int) -> None:
    """Of the results around `place`, put in doubt the first group of calls that lacks one."""
    while not isinstance(asking := messages[place], AssistantMessage):
        place -= 1
    if asking.stop_reason == "length":  # No call of a message that was cut off runs.
        return
    lacks_result = False
    for at, call in enumerate(asking.tool_calls, place + 1):
        if lacks_result and not call.with_previous:
            return
        if messages[at].content == NOT_STARTED:
            messages[at] = _stand_in(call, UNKNOWN_OUTCOME)
        lacks_result |= messages[at].content == UNKNOWN_OUTCOME


def _is_stopped(entry: Entry) -> bool:
    """Whether the entry is the last of a run that was aborted."""
    message = entry.message
    if type(message) is AssistantMessage:
        return message.stop_reason == "aborted" and entry.run_id is not None
    return entry.stopped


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
