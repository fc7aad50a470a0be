"""What a file in a sessions folder is, by its name and its first lines. All of this blocks."""

import re
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.disk import FileReader
from turnkeeper.patterns import lazy_pattern
from turnkeeper.sessions.inventory import FileKind, StoredFile
from turnkeeper.storage.format.lines import OWNER, Owner
from turnkeeper.transcript.entries import Entry, Header, epoch_ms
from turnkeeper.transcript.parse import parse_entry, parse_header

SESSION_FILE = re.compile(rb'("sessionFile"\s*:\s*)("(?:[^"\\]|\\.)*")')
"""In a row's JSON: its transcript, and those of its checkpoints."""

OPENING_BYTES = 16 * 1024
_CLOSING_BYTES = 4096
_ARCHIVE = lazy_pattern(
    r"(.+\.jsonl)\.(?:(reset|deleted|bak)\.(\d{4}-\d\d-\d\dT)([\d.-]+Z)|bak-\d+-\d+)", re.DOTALL
)
_ARCHIVE_KINDS: dict[str, FileKind] = {"reset": "reset", "deleted": "deleted"}
_SIDECAR = lazy_pattern(r"(.+)\.trajectory(?:\.jsonl|-path\.json)", re.DOTALL)
_CHECKPOINT = lazy_pattern(r".+\.checkpoint\.[0-9a-f-]{36}\.jsonl", re.IGNORECASE)
_TRACED_KEY = lazy_pattern(rb'"sessionKey"\s*:\s*("(?:[^"\\]|\\.)*")')
_SETTINGS = ("session", "model_change", "thinking_level_change")
_TEXT = msgspec.json.Decoder(str)


class Named(NamedTuple):
    kind: FileKind
    transcript: str
    archived_at: int | None = None


def read_name(name: str) -> Named:
    if archive := _ARCHIVE.fullmatch(name):
        transcript, reason, day, time = archive.groups()
        archived_at = epoch_ms(day + time.replace("-", ":")) if reason else None
        return Named(_ARCHIVE_KINDS.get(reason, "backup"), transcript, archived_at)
    if sidecar := _SIDECAR.fullmatch(name):
        return Named("sidecar", f"{sidecar[1]}.jsonl")
    if _CHECKPOINT.fullmatch(name):
        return Named("checkpoint", name)
    return Named("transcript" if name.endswith(".jsonl") else "other", name)


def describe(disk: FileReader, folder: str, name: str) -> StoredFile | None:
    """`None` if it is gone. A link, a folder or a file that cannot be read is `other`."""
    path, (kind, transcript, archived_at) = f"{folder}/{name}", read_name(name)
    if (stamp := disk.stamp(path)) is None:
        return None
    since = archived_at or stamp.modified_ns // 1_000_000
    file = StoredFile(name, kind, stamp.size, since, transcript)
    if kind == "other":
        return file
    try:
        with disk.opened(path, "read") as fd:
            opening = disk.read_at(fd, 0, OPENING_BYTES)
            # In a transcript that OpenClaw began, the session's key is on the last line.
            start = max(stamp.size - _CLOSING_BYTES, 0)
            closing = disk.read_at(fd, start, _CLOSING_BYTES) if kind != "transcript" else b""
    except FileNotFoundError:
        return None
    except OSError:
        return replace(file, kind="other")
    if kind == "sidecar":
        traced = _TRACED_KEY.search(opening)
        return replace(file, owner=quoted_text(traced[1]) if traced else None)
    return _with_opening(file, opening.split(b"\n"), closing.rstrip().rpartition(b"\n")[2])


def last_part(path: str) -> str:
    """Only a file's name counts, on whichever system its path was written."""
    return path.rpartition("/")[2].rpartition("\\")[2]


def quoted_text(literal: bytes) -> str:
    try:
        return jsontext.decode(literal, _TEXT)
    except msgspec.DecodeError:
        return ""


def _with_opening(file: StoredFile, lines: list[bytes], last_line: bytes) -> StoredFile:
    header = parse_header(lines[0]) or Header()
    owner = _owner_in(b"".join(lines[1:2])) or _owner_in(last_line)
    entries = (parse_entry(line) for line in lines if line.strip())
    return replace(
        file,
        session_id=header.id or None,
        parent=last_part(header.parent_session or "") or None,
        owner=owner.session_key if owner else None,
        previous=owner.previous if owner else None,
        blank=file.size <= OPENING_BYTES and all(map(_says_nothing, entries)),
        torn=not owner and any(line.strip() and not parse_entry(line) for line in lines[:-1][:2]),
    )


def _owner_in(line: bytes) -> Owner | None:
    entry = parse_entry(line) if OWNER.encode() in line else None
    if entry and entry.custom_type == OWNER and jsontext.converts(entry.data, Owner):
        return msgspec.convert(entry.data, Owner)
    return None


def _says_nothing(entry: Entry | None) -> bool:
    return entry is not None and (
        entry.type in _SETTINGS or entry.custom_type in (OWNER, "model-snapshot")
    )
