"""The checker's own reading of a transcript's bytes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnkeeper.testing.chaos.checker.ledger import tags_in

Json = dict[str, Any]

_TRANSCRIPT = re.compile(r".*\.jsonl(\.(reset|deleted)\.[^/]+)?")


@dataclass
class Transcript:
    path: str
    entries: list[Json]
    branch: list[Json]
    """From the root to the last entry."""
    breaks: list[str]
    """Entries whose parent is missing, though no damaged line could have held it."""

    @classmethod
    def read(cls, path: str, data: bytes) -> "Transcript":
        entries: list[Json] = []
        places: dict[str | None, int] = {None: -1}
        parents: list[int] = []
        breaks: list[str] = []
        is_damaged = False
        for line in data.split(b"\n"):
            entry = parse(line)
            is_damaged |= b"\0" in line
            if entry is None or entry.get("type") == "session":
                continue
            if entry.get("parentId") not in places and not is_damaged:
                breaks.append(entry["id"])
            parents.append(places.get(entry.get("parentId"), len(entries) - 1))
            places[entry["id"]] = len(entries)
            entries.append(entry)
        branch, at = [], len(entries) - 1
        while at >= 0:
            branch.append(entries[at])
            at = parents[at]
        return cls(path, entries, branch[::-1], breaks)


def is_transcript(path: str) -> bool:
    return _TRANSCRIPT.fullmatch(path) is not None


def read_transcripts(files: Mapping[str, bytes]) -> list[Transcript]:
    return [Transcript.read(path, data) for path, data in files.items() if is_transcript(path)]


def parse(line: bytes) -> Json | None:
    try:
        value = json.loads(line.strip(b"\0").decode())
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def role_of(entry: Json) -> str:
    """`user`, `toolResult`, or for an assistant `call`, `reply` or `failure`; else its type."""
    message = entry.get("message", {})
    if message.get("role") != "assistant":
        return str(message.get("role", entry["type"]))
    if message.get("stopReason") in ("error", "aborted"):
        return "failure"
    return "call" if call_ids(entry) else "reply"


def text_of(entry: Json) -> str:
    content = entry.get("message", entry).get("content") or ""
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


def call_ids(entry: Json) -> list[str]:
    content = entry.get("message", {}).get("content")
    blocks = content if isinstance(content, list) else []
    return [block["id"] for block in blocks if block["type"] == "toolCall"]


def tag_of(entry: Json) -> str | None:
    """Of a message, reply or note. A tool's result may quote others, so it has none."""
    if role_of(entry) in ("user", "reply", "custom_message"):
        return next(iter(tags_in(text_of(entry))), None)
    return None


def context_of(branch: Sequence[Json]) -> tuple[str, Sequence[Json]]:
    """The latest summary, and the entries that it leaves in the context."""
    ids = [entry["id"] for entry in branch]
    for at in reversed(range(len(branch))):
        if (compaction := branch[at])["type"] == "compaction":
            kept = compaction.get("firstKeptEntryId")
            return compaction["summary"], branch[ids.index(kept) if kept in ids[:at] else at :]
    return "", branch
