"""Mending a transcript, so that OpenClaw reads the same conversation in it as Turnkeeper does."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.transcript.entries import VERSION, Entry, Header
from turnkeeper.transcript.messages import AssistantMessage
from turnkeeper.transcript.parse import numbered, parse_entry, parse_header
from turnkeeper.transcript.tree import active_branch

_ENTRY_START = re.compile(rb'\{"type":"(?:message|custom|custom_message|compaction)"')


class Mended(NamedTuple):
    faults: list[str]
    data: bytes


def mend(data: bytes, header: Header) -> Mended | None:
    """`None` if nothing is wrong. `header` is for a file that has lost its own."""
    entries, damaged = list[Entry](), list[int]()
    for number, line in enumerate(data.split(b"\n"), 1):
        entry = parse_entry(line)
        if entry is None and line.strip():
            damaged.append(number)
            entry = _after_fragment(line)
        if entry:
            entries.append(entry)
    faults = [f"{len(damaged)} damaged line(s), from line {damaged[0]}"] if damaged else []
    lines, entries = [entry.line for entry in entries], numbered(entries)
    if orphans := set(active_branch(entries, whole=True).orphans):
        faults.append(f"{len(orphans)} entry(s) whose parent is missing")
        for at in (at for at, entry in enumerate(entries) if entry.id in orphans):
            before = active_branch(entries[:at], whole=True).entries
            fields: dict[str, object] = {**jsontext.decode(lines[at], jsontext.RAW_OBJECT)}
            lines[at] = jsontext.encode(fields | {"parentId": before[-1].id if before else None})
    if (entries or damaged) and not (entries and entries[0].type == "session"):
        faults.append("no header")
        lines.insert(0, jsontext.encode(header))
    return Mended(faults, b"\n".join([*lines, b""])) if faults else None


def with_a_reply(data: bytes, reply: Entry) -> bytes | None:
    """At its next turn, OpenClaw empties a transcript that has neither a reply nor a parent.

    `None` if this one would lose no message that Turnkeeper accepted.
    """
    first, *rest = data.rstrip().split(b"\n")
    header, entries = parse_header(first), list[Entry]()
    if not header or header.parent_session or header.version != VERSION:
        return None
    for entry in filter(None, map(parse_entry, rest)):
        if isinstance(entry.message, AssistantMessage):
            return None
        entries.append(entry)
    branch = active_branch(entries, whole=True).entries
    if not any(entry.run_id and entry.for_model for entry in branch):
        return None
    return b"\n".join([first, *rest, jsontext.encode(replace(reply, parent_id=branch[-1].id)), b""])


def _after_fragment(line: bytes) -> Entry | None:
    """A whole entry that was appended to a line which a crash had cut short."""
    found = (parse_entry(line[start.start() :]) for start in _ENTRY_START.finditer(line))
    return next((entry for entry in found if entry and entry.id), None)
