"""The checker's own reading of a transcript's bytes."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from turnkeeper.testing.chaos.checker.ledger import tags_in

Json = dict[str, Any]

OWNER, RETIRED = "turnkeeper:session", "turnkeeper:retired"
"""The types of the entries that begin and end a transcript."""

_TRANSCRIPT = re.compile(r".*\.jsonl(\.(reset|deleted)\.[^/]+)?")


class Move(NamedTuple):
    """An entry that does not follow the leaf."""

    entry: Json
    left: str | None
    """The leaf until then."""
    target: str | None


class Transcript:
    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.name = path, name_of(path)
        self.header: Json = {}
        self.entries: list[Json] = []
        self.moves: list[Move] = []
        self.breaks: list[str] = []
        """Entries whose parent is missing, though no damaged line could have held it."""
        self._parents: list[int] = []
        self._places: dict[str | None, int] = {None: -1}
        self._leaf, is_damaged = -1, False
        for line in data.split(b"\n"):
            is_damaged |= b"\0" in line
            if (entry := _parse_entry(line)) and entry.get("type") == "session":
                self.header = entry
            elif entry:
                self._add(entry, is_damaged)

    @classmethod
    def read(cls, path: str, data: bytes) -> "Transcript":
        return cls(path, data)

    @property
    def branch(self) -> list[Json]:
        """From the root to the leaf."""
        return self._branch(self._leaf)

    @property
    def conversation(self) -> list[Json]:
        """The branch without the entries that name the session and retire the file."""
        return [entry for entry in self.branch if entry.get("customType") not in (OWNER, RETIRED)]

    @property
    def session(self) -> str | None:
        return self._owner.get("sessionKey")

    @property
    def created(self) -> str:
        return str(self.header.get("timestamp"))

    @property
    def parent(self) -> str:
        """The name of the transcript from which `copied` came, or nothing."""
        return name_of(self.header.get("parentSession") or "")

    @property
    def copied(self) -> list[Json]:
        return self.entries[1 : self._last_copied + 1]

    def may_be_of(self, session: str) -> bool:
        """A crash can tear the entry that names a transcript's session."""
        return self.session in (session, None)

    def wrote(self, entry_id: str) -> bool:
        """Whether it holds this entry, and not as a copy."""
        return any(entry["id"] == entry_id for entry in self.entries[self._last_copied + 1 :])

    def branch_to(self, entry_id: str | None) -> list[Json]:
        return self._branch(self._places.get(entry_id, -1))

    @property
    def _owner(self) -> Json:
        is_named = self.entries and self.entries[0].get("customType") == OWNER
        return self.entries[0]["data"] if is_named else {}

    @property
    def _last_copied(self) -> int:
        return self._places.get(self._owner.get("copiedUntil"), -1)

    def _add(self, entry: Json, is_damaged: bool) -> None:
        is_leaf = entry["type"] == "leaf"
        follows = entry.get("targetId" if is_leaf else "parentId")
        if follows not in self._places and not is_damaged:
            self.breaks.append(entry["id"])
        parent = self._places.get(follows, self._leaf)
        if parent != self._leaf:
            self.moves.append(Move(entry, self.entries[self._leaf]["id"], follows))
        self._leaf = self._places[entry["id"]] = parent if is_leaf else len(self.entries)
        self._parents.append(parent)
        self.entries.append(entry)

    def _branch(self, at: int) -> list[Json]:
        branch = []
        while at >= 0:
            branch.append(self.entries[at])
            at = self._parents[at]
        return branch[::-1]


def name_of(path: str) -> str:
    """A transcript keeps this name when it is archived."""
    return path.rpartition("/")[2].partition(".jsonl")[0]


@lru_cache(maxsize=1024)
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


_parse_entry = lru_cache(maxsize=1024)(parse)
"""A transcript is read many times in a trial. Nothing may change what this returns."""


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


def visible_tags(branch: Sequence[Json]) -> set[str]:
    """The messages, replies and notes that a model would be shown, themselves or summarised."""
    summary, entries = context_of(branch)
    summaries = [summary, *(e["summary"] for e in entries if e["type"] == "branch_summary")]
    tags = {*filter(None, map(tag_of, entries)), *tags_in(" ".join(summaries).lower())}
    return {tag for tag in tags if tag[0] in "mrf"}
