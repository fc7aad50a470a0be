"""From a line's bytes to an entry, whichever version of the format wrote it."""

from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.transcript.entries import MAX_LINE_BYTES, Entry, Header
from turnkeeper.transcript.messages import Block

_ENTRY = msgspec.json.Decoder(Entry, strict=False)
_HEADER = msgspec.json.Decoder(Header, strict=False)
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_BOM = b"\xef\xbb\xbf"


def parse_entry(line: bytes) -> Entry | None:
    """`None` for a line that is no entry at all. The header reads as an entry of type `session`."""
    if len(line) > MAX_LINE_BYTES:
        return None
    line = line.removeprefix(_BOM).strip(b" \t\r\0")
    try:
        try:
            entry = jsontext.decode(line, _ENTRY)
        except msgspec.ValidationError:
            entry = _understood_part(jsontext.decode(line, _OBJECT))
    except msgspec.DecodeError:
        return None
    return entry.stored_as(line)


def parse_header(line: bytes) -> Header | None:
    try:
        return jsontext.decode(line.removeprefix(_BOM), _HEADER)
    except msgspec.DecodeError:
        return None


def numbered(entries: list[Entry]) -> list[Entry]:
    """Give a whole version 1 file its ids: its entries have none, and are named by position."""

    def with_ids(position: int, entry: Entry) -> Entry:
        kept = entry.first_kept_entry_id
        if kept is None and entry.first_kept_entry_index is not None:
            kept = f"{entry.first_kept_entry_index:08x}"
        changed = msgspec.structs.replace(entry, id=f"{position:08x}", first_kept_entry_id=kept)
        return changed.stored_as(entry.line)

    first = 0 if entries and entries[0].type == "session" else 1
    return [entry if entry.id else with_ids(at, entry) for at, entry in enumerate(entries, first)]


def _understood_part(fields: dict[str, Any]) -> Entry:
    """Roles, blocks and values that we do not know stay in the file, and cost only themselves."""
    if isinstance(message := fields.get("message"), dict):
        fields = {**fields, **_message_fields(message)}
    valid = {
        name: value
        for name, value in fields.items()
        if jsontext.converts({"type": "", name: value}, Entry)
    }
    return msgspec.convert(valid, Entry, strict=False)


def _message_fields(message: dict[str, Any]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if not isinstance(content, str):
        blocks = content if isinstance(content, list) else []
        content = [block for block in blocks if jsontext.converts(block, Block)]
    if role in ("custom", "hookMessage"):
        return {"type": "custom_message", "content": content, "display": message.get("display")}
    if role == "bashExecution":
        ran = f"I ran `{message.get('command')}` (exit code {message.get('exitCode')}):\n"
        text = None if message.get("excludeFromContext") else f"{ran}{message.get('output', '')}"
        return {"type": "custom_message", "content": text, "display": True}
    core = {"role": role, "content": content, "toolCallId": message.get("toolCallId")}
    valid = {
        name: value
        for name, value in message.items()
        if jsontext.converts({"type": "message", "message": {**core, name: value}}, Entry)
    }
    return {"message": {**valid, **core}}
