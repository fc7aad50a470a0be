"""What the assistant did unasked, as a transcript shows it. All of this is pure.

A run that no person started is known by its id, which each of its entries carries.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage, Text, Usage, UserMessage
from turnkeeper.transcript.silence import deliverable

_HEARTBEAT_ID = re.compile(r"heartbeat:\d{10,}")
_OPENCLAWS_PROMPT = "[OpenClaw heartbeat poll]"
"""What OpenClaw stores as the message of a heartbeat."""
_ANNOUNCEMENT = "announcement:"
_UNASKED_ID = re.compile(r"(?:heartbeat|wake|cron|manual|announcement):.{10}")


def heartbeat_id(due_ms: int) -> str:
    """The run id of the heartbeat that is due then. It is the same on every node."""
    return f"heartbeat:{due_ms:010}"


def is_heartbeat(run_id: str | None) -> bool:
    return run_id is not None and _HEARTBEAT_ID.fullmatch(run_id) is not None


def ends_quiet_heartbeat(entry: Entry) -> bool:
    """Whether this is the last entry of a heartbeat that was silent, failed or was aborted."""
    return is_heartbeat(entry.run_id) and _ends_quietly(entry)


def is_quiet_heartbeat(opening: Entry, closing: Entry) -> bool:
    """Whether these begin and end such a heartbeat, be it ours or one that OpenClaw stored."""
    if opening.run_id:
        return opening.run_id == closing.run_id and ends_quiet_heartbeat(closing)
    is_poll = opening.message is not None and opening.message.text == _OPENCLAWS_PROMPT
    return is_poll and not closing.run_id and _ends_quietly(closing)


def announcement_id(delivery_id: str) -> str:
    """The id of the run that stores a delivery in the session of the chat that gets it."""
    return f"{_ANNOUNCEMENT}{delivery_id}"


def is_announcement(entry: Entry) -> bool:
    """Whether this is a message that was written in another session, for this chat."""
    is_named_so = entry.run_id is not None and entry.run_id.startswith(_ANNOUNCEMENT)
    return is_named_so and type(entry.message) is AssistantMessage


def reaches_a_persons_turn(entries: Sequence[Entry]) -> bool:
    """Whether the end of a branch is long enough for `unanswered_announcements`."""
    return any(map(_is_of_a_persons_turn, entries))


def unanswered_announcements(entries: Sequence[Entry], since_ms: int) -> list[Entry]:
    """What the assistant has said unasked after `since_ms`, and after a person's last turn.

    A reply comes with the entry that began its run, but without the run's tool calls, its thinking
    and its counts, which describe a context that it is leaving.
    """
    kept: list[Entry] = []
    opening: list[Entry] = []
    for entry in entries:
        message = entry.message
        if _is_of_a_persons_turn(entry):
            kept = []
        elif type(message) is UserMessage:
            opening = [entry]
        elif type(message) is AssistantMessage and _speaks(message) and not message.tool_calls:
            said = replace(message, content=(Text(message.text),), usage=Usage())
            if (message.timestamp or 0) > since_ms:
                kept += [*([] if is_announcement(entry) else opening), replace(entry, message=said)]
            opening = []
    return kept


def _is_of_a_persons_turn(entry: Entry) -> bool:
    return entry.message is not None and not _UNASKED_ID.match(entry.run_id or "")


def _ends_quietly(entry: Entry) -> bool:
    if type(message := entry.message) is not AssistantMessage:
        return False
    return message.failed or not (message.tool_calls or _speaks(message))


def _speaks(message: AssistantMessage) -> bool:
    return not message.failed and bool(deliverable(message.text, background=True).strip())
