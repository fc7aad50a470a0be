"""Finding the rows in a `sessions.json` that does not parse."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from turnkeeper.storage.format.kinds import quoted_text

_MEMBER = re.compile(r'("(?:[^"\\\n]|\\.){1,1024}")\s*:\s*(?=\{)')
_DECODER = json.JSONDecoder(parse_constant=int)  # Which refuses NaN, as JSON does.


class Piece(NamedTuple):
    """A row and whatever follows it, or what comes before the first row."""

    key: str | None
    row: bytes | None
    """`None` unless the row is whole."""
    data: bytes


def pieces(data: bytes) -> Iterator[Piece]:
    """All of `data`, cut where each row begins."""
    text = data.decode("latin-1")  # One character for each byte, whatever the damage.
    key = row = None
    start = position = 0
    while member := _MEMBER.search(text, position):
        name, end = quoted_text(data[slice(*member.span(1))]), _row_end(text, member)
        position = end or member.end()
        if end or name.startswith("agent:"):
            yield Piece(key, row, data[start : member.start()])
            key, row, start = name, data[member.end() : end] if end else None, member.start()
    yield Piece(key, row, data[start:])


def _row_end(text: str, member: re.Match[str]) -> int | None:
    try:
        value, end = _DECODER.raw_decode(text, member.end())
    except (ValueError, RecursionError):
        return None
    # Objects inside a row have a `sessionId` too, but no `updatedAt`.
    is_row = member[1].startswith('"agent:') or {"sessionId", "updatedAt"} <= value.keys()
    return end if is_row else None
