"""`truncateAfterCompaction`: what the transcript that follows a compaction holds."""

import unicodedata

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry, epoch_ms
from turnkeeper.transcript.messages import AssistantMessage, Text, UserMessage

DUPLICATE_MIN_CHARS = 24  # People do say "yes" twice.
DUPLICATE_WINDOW_MS = 60_000

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def successor_entries(context: Context) -> list[Entry]:
    """The entries of `context` as one chain from a new root, without a channel's retries."""
    duplicates = _duplicate_turns(context)
    kept = [
        entry
        for entry in context.entries
        if entry.id not in duplicates
        and entry.type != "leaf"
        and (entry.type != "compaction" or entry is context.compaction)
    ]
    entries: list[Entry] = []
    for entry in kept:
        changes: dict[str, str | None] = {"parent_id": entries[-1].id if entries else None}
        if entry is context.compaction:
            changes["first_kept_entry_id"] = kept[0].id
        if entry.append_mode:  # It is on the branch now, whatever it was when written.
            changes["append_mode"] = None
        entries.append(_changed(entry, changes))
    return entries


def _duplicate_turns(context: Context) -> set[str]:
    """User entries that repeat, within a minute, what the same sender has just sent."""
    in_context = set(context.recent_ids)
    last_sent: dict[tuple[str | None, str], int] = {}
    duplicates = set()
    for entry in context.entries:
        message = entry.message
        if not isinstance(message, UserMessage) or entry.id not in in_context:
            continue
        text = unicodedata.normalize("NFC", " ".join(message.text.split())).lower()
        sent_at = message.timestamp or epoch_ms(entry.timestamp)
        is_plain = all(isinstance(block, Text) for block in message.blocks)
        if sent_at is None or len(text) < DUPLICATE_MIN_CHARS or not is_plain:
            continue
        key = (message.sender.id if message.sender else None, text)
        if key in last_sent and abs(sent_at - last_sent[key]) <= DUPLICATE_WINDOW_MS:
            duplicates.add(entry.id)
        last_sent[key] = sent_at
    match context.recent[-2:]:
        case [AssistantMessage(), UserMessage()]:  # Without it there is nothing left to answer.
            duplicates.discard(context.recent_ids[-1])
    return duplicates


def _changed(entry: Entry, changes: dict[str, str | None]) -> Entry:
    """`entry` with new values. In its line, the bytes of all other fields stay as they are."""
    if all(getattr(entry, name) == value for name, value in changes.items()):
        return entry
    stored_names = dict(zip(Entry.__struct_fields__, Entry.__struct_encode_fields__, strict=True))
    fields = jsontext.decode(entry.line, _FIELDS)
    line = jsontext.encode(fields | {stored_names[name]: value for name, value in changes.items()})
    return replace(entry, **changes).stored_as(line)
