"""What recall keeps of an entry, and the answer that it gives."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo

import msgspec

from turnkeeper import jsontext
from turnkeeper.transcript.entries import Entry, epoch_ms
from turnkeeper.transcript.history import is_note, is_shown
from turnkeeper.transcript.markup import without_markup
from turnkeeper.transcript.messages import AssistantMessage, ToolResultMessage, UserMessage

TOOL_NAME = "history_search"
MAX_ANSWER_CHARS = 8000
PASSAGE_CHARS = 1000
OVERLAP_CHARS = 300
"""Where there is no space to cut at, passages overlap, so that an identifier is whole in one."""

_UP_TO_LAST_SPACE = re.compile(r".*\s", re.DOTALL)
_LATEST_MS = 253_370_764_800_000  # The year 9999.


class Hit(msgspec.Struct, frozen=True, rename="camel"):
    """A message, or one passage of a long one."""

    message_id: str
    role: str
    """`user`, `assistant`, `toolCall`, `toolResult`, `note` or `custom`."""
    text: str
    timestamp: int
    """Epoch milliseconds."""
    place: int = 0
    """Its number among the session's passages, until the index is next rebuilt."""

    def moment(self, zone: tzinfo | None) -> datetime:
        return datetime.fromtimestamp(self.timestamp / 1000, zone)

    def line(self, zone: tzinfo | None = UTC) -> str:
        # Later lines are indented, so that no text can pose as another hit.
        text = "\n ".join(self.text.splitlines())
        return f"#{self.place} {self.moment(zone):%Y-%m-%d} {self.role}: {text}"


def passages(entry: Entry) -> Iterator[Hit]:
    """What can be found of an entry. Summaries cannot: what they summarise can."""
    timestamp = (entry.message and entry.message.timestamp) or epoch_ms(entry.timestamp) or 0
    for role, text in _said(entry).items():
        for piece in filter(None, map(str.strip, _pieces(text))):
            yield Hit(entry.id, role, piece, min(max(timestamp, 0), _LATEST_MS))


def packed(hits: Iterable[Hit]) -> list[Hit]:
    """Those of `hits`, best first, that fit one answer."""
    spare, kept = MAX_ANSWER_CHARS + 1, []
    for hit in hits:
        if (cost := len(hit.line()) + 1) <= spare:
            spare -= cost
            kept.append(hit)
    return kept


def packed_around(hits: Iterable[Hit], place: int) -> list[Hit]:
    """The unbroken stretch of `hits` around `place` that fits one answer, in order."""
    nearest = sorted(hits, key=lambda hit: (abs(hit.place - place), -hit.place))
    unbroken = [hit for hit, kept in zip(nearest, packed(nearest), strict=False) if hit is kept]
    return sorted(unbroken, key=lambda hit: hit.place)


def answer(hits: Sequence[Hit], zone: tzinfo | None) -> str:
    return "\n".join(hit.line(zone) for hit in hits)


def _said(entry: Entry) -> dict[str, str]:
    """By role."""
    match message := entry.message:
        case AssistantMessage():
            calls = [
                f"{call.name} {jsontext.encode(call.arguments).decode()}"
                for call in message.tool_calls
                if call.name != TOOL_NAME
            ]
            said = {
                "note" if is_note(entry) else "assistant": without_markup(message.text),
                "toolCall": "\n".join(calls),
            }
            return said if is_shown(entry) else {}
        case ToolResultMessage():
            return {} if message.tool_name == TOOL_NAME else {"toolResult": message.text}
    told = entry.for_model if entry.type in ("message", "custom_message") else None
    if told and isinstance(message, UserMessage):
        return {"user": told.text.strip() or "[attachment]"}  # An edit needs its place.
    return {"custom": told.text} if told else {}


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while (end := start + PASSAGE_CHARS) < len(text):
        space = _UP_TO_LAST_SPACE.match(text, start + PASSAGE_CHARS // 2, end)
        yield text[start : space.end() if space else end]
        start = space.end() if space else end - OVERLAP_CHARS
    yield text[start:]
