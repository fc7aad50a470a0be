"""What the assistant did unasked, as a transcript shows it. All of this is pure.

A run that no person started is known by its id, which each of its entries carries.
"""

import re
from collections.abc import Sequence

from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import AssistantMessage
from turnkeeper.transcript.silence import deliverable

_HEARTBEAT_ID = re.compile(r"heartbeat:\d{10,}")
_UNASKED_ID = re.compile(r"(?:heartbeat|wake|cron|manual|announcement):.{10}")


def heartbeat_id(due_ms: int) -> str:
    """The run id of the heartbeat that is due then. It is the same on every node."""
    return f"heartbeat:{due_ms:010}"


def is_heartbeat(run_id: str | None) -> bool:
    return run_id is not None and _HEARTBEAT_ID.fullmatch(run_id) is not None


def ends_quiet_heartbeat(entry: Entry) -> bool:
    """Whether this is the last entry of a heartbeat that was silent, failed or was aborted."""
    message = entry.message
    if type(message) is not AssistantMessage or not is_heartbeat(entry.run_id):
        return False
    return message.failed or not (message.tool_calls or _speaks(message))


def unanswered_announcements(entries: Sequence[Entry], since_ms: int) -> list[Entry]:
    """What the assistant has said unasked after `since_ms`, and after the last thing it was asked.

    Each reply comes with the entry that began its run, and without the run's tool calls.
    """
    openings: dict[str, Entry] = {}
    replies: dict[str, Entry] = {}
    for entry in reversed(entries):
        run_id, message = entry.run_id or "", entry.message
        if not _UNASKED_ID.match(run_id):
            if message:
                break
        elif type(message) is not AssistantMessage:
            openings[run_id] = entry
        elif _speaks(message) and not message.tool_calls and (message.timestamp or 0) > since_ms:
            replies.setdefault(run_id, entry.without_thinking or entry)
    runs = [run_id for run_id in reversed(replies) if run_id in openings]
    return [entry for run_id in runs for entry in (openings[run_id], replies[run_id])]


def _speaks(message: AssistantMessage) -> bool:
    return not message.failed and bool(deliverable(message.text, background=True).strip())
