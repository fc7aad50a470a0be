"""OpenClaw 2026.9's rows and transcripts in the format of our files. All of this is pure.

Its transcripts (version 4) differ from ours (version 3) in two ways that change what a model is
sent. A reset is an entry in the middle of a transcript, where we start a new file. And a message
can be marked as no part of the context. Every other entry is kept byte for byte.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.storage.format.lines import OWNER, Owner
from turnkeeper.transcript.entries import VERSION, Entry, Header, epoch_ms
from turnkeeper.transcript.parse import parse_entry, parse_header
from turnkeeper.transcript.tree import active_branch, chained

_RESET = "openclaw:reset"
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_CACHES = ("skillsSnapshot", "systemPromptReport")
"""Most of a row's bytes. OpenClaw works them out again for each turn."""
_LAST_ROUTE = {
    "channel": "lastChannel",
    "to": "lastTo",
    "accountId": "lastAccountId",
    "threadId": "lastThreadId",
}


class Transcript(NamedTuple):
    header: Header
    lines: Sequence[bytes]
    copied_until: str | None = None
    """The last entry that the transcript before this one has too."""

    @property
    def ended_at(self) -> int | None:
        """When its last entry was written."""
        last = parse_entry(self.lines[-1]) if self.lines else None
        return epoch_ms(last.timestamp) if last else None

    def file(self, session_id: str, key: str, previous: str | None) -> bytes:
        """As our runtime would have begun it: its second line names its session."""
        header = replace(self.header, version=VERSION, id=session_id, parent_session=None)
        data = msgspec.to_builtins(Owner(key, previous, self.copied_until))
        owner_id = f"{session_id}:owner"
        owner = Entry("custom", owner_id, None, header.timestamp, custom_type=OWNER, data=data)
        return b"\n".join([jsontext.encode(header), owner.line, *self.lines, b""])


class Split(NamedTuple):
    before: Transcript
    reset_at: int | None
    after: Transcript


def transcript_of(lines: Sequence[bytes]) -> Transcript:
    # In JSON, a line break can only be white space between two tokens.
    lines = [line.replace(b"\n", b" ") for line in lines if line.strip()]
    header = parse_header(lines[0]) if lines else None
    return Transcript(header or Header(), [*map(_in_version_3, lines[bool(header) :])])


def split_at_reset(transcript: Transcript) -> Split | None:
    """The parts before and after the last reset on the active branch, if there is one."""
    if not any(_RESET.encode() in line for line in transcript.lines):
        return None
    places: dict[int, int] = {}
    entries: list[Entry] = []
    for place, line in enumerate(transcript.lines):
        if entry := parse_entry(line):
            places[id(entry)] = place
            entries.append(entry)
    branch = active_branch(entries, whole=True).entries
    resets = [at for at, entry in enumerate(branch) if entry.custom_type == _RESET]
    if not resets:
        return None
    earlier, reset = branch[: resets[-1]], branch[resets[-1]]
    # A scheduled reset keeps the last few messages.
    ids = [entry.id for entry in earlier]
    first_kept = ids.index(reset.first_kept_entry_id) if reset.first_kept_entry_id in ids else None
    kept = [] if first_kept is None else [entry for entry in earlier[first_kept:] if entry.message]
    opening = [entry.line for entry in chained([*kept, reset])]
    place = places[id(reset)]
    after = Transcript(
        replace(transcript.header, timestamp=reset.timestamp),
        [*opening, *transcript.lines[place + 1 :]],
        kept[-1].id if kept else None,
    )
    before = Transcript(transcript.header, transcript.lines[:place])
    return Split(before, epoch_ms(reset.timestamp), after)


def row_of(written: str, session_id: str) -> dict[str, Any]:
    """Raises `msgspec.DecodeError` if the row is no JSON object."""
    row = jsontext.decode(written.encode(), _OBJECT)
    for name in (*_CACHES, "sessionFile"):
        row.pop(name, None)
    if row.get("status") == "running":  # That run is OpenClaw's, and nothing here will end it.
        del row["status"]
    delivery = row.pop("delivery", None)
    if isinstance(delivery, dict) and isinstance(context := delivery.get("context"), dict):
        row |= {ours: context[name] for name, ours in _LAST_ROUTE.items() if name in context}
        row |= {name: delivery[name] for name in ("route", "origin") if name in delivery}
        row["deliveryContext"] = context
    return row | {"sessionId": session_id}


def _in_version_3(line: bytes) -> bytes:
    """A reset, or a message outside the context, becomes a `custom` entry with the same id."""
    if b'"reset"' not in line and b'"excludeFromContext"' not in line:
        return line
    try:
        fields = jsontext.decode(line, _OBJECT)
    except msgspec.DecodeError:
        return line  # A reader passes over it, and logs that.
    if fields.get("type") == "reset":
        return jsontext.encode(fields | {"type": "custom", "customType": _RESET})
    if isinstance(message := fields.get("message"), dict) and message.get("excludeFromContext"):
        del fields["message"]
        excluded = {"type": "custom", "customType": "openclaw:excluded", "data": message}
        return jsontext.encode(fields | excluded)
    return line
