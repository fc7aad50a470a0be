"""Which transcripts are one session's own, across its resets and rotations. All of this blocks.

- A file that names its session, as Turnkeeper's do, belongs to that session and no other.
- A file that names none is OpenClaw's. It counts only if the row's earlier ids or the session's
  own files lead to it, and that link cannot be a fork's link to its parent.
- A file in doubt is left out. So search and erasure never reach another session's text.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec

from turnkeeper import jsontext
from turnkeeper.disk import FileReader
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.kinds import last_part
from turnkeeper.storage.format.layout import Layout, transcript_name
from turnkeeper.storage.format.lines import OWNER, Owner
from turnkeeper.transcript.parse import parse_entry, parse_header

_OPENING_BYTES = 16 * 1024
_REMEMBERED_ABSENCES = 10_000
_NAME = re.compile(
    r"(?P<made>\d{4}-[\dT-]+Z_)?(?P<id>[^\0]{1,200}?)(?:-topic-[^\0]{0,64})?"
    r"\.jsonl(?P<archived>\.reset\.[\w.-]{1,40})?"
)


class FirstLines(NamedTuple):
    owner: Owner | None
    parent: str | None = None
    session_id: str | None = None


@runtime_checkable
class NameIndex(Protocol):
    """A `FileReader` that finds a session id's files without listing their folder."""

    def names_with(self, folder: str, session_id: str) -> list[str]:
        """At least the names that start with the id, or with a time and then the id."""


class FolderCache:
    """Finds the files whose names have a time in them. Keep one, and folders are seldom listed."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """By folder. One string, because a folder can hold a million archives."""
        self._absent: set[str] = set()

    def find(self, disk: FileReader, folder: str, name: str, listed: set[str]) -> list[str]:
        """The paths of the transcript `name`, or of its archived or time-prefixed forms.

        A folder is listed at most once for each `listed` set, which this adds to.
        """
        if not (named := _NAME.fullmatch(name)):
            return []
        if disk.stamp(path := f"{folder}/{name}"):
            return [path]
        if isinstance(disk, NameIndex):
            names = disk.names_with(folder, named["id"])
            return [f"{folder}/{each}" for each in names if _timed_id(each) == named["id"]]

        def existing() -> list[str]:
            names = self._recalled(folder, named["id"])
            return [found for each in names if disk.stamp(found := f"{folder}/{each}")]

        if (paths := existing()) or path in self._absent:
            return paths
        if folder not in listed:
            timed = (each for each in disk.names(folder) if ".reset." in each or "Z_" in each)
            self._remember(folder, timed)
            listed.add(folder)
        if not (paths := existing()):
            if len(self._absent) >= _REMEMBERED_ABSENCES:
                self._absent.clear()
            self._absent.add(path)
        return paths

    def _remember(self, folder: str, names: Iterable[str]) -> None:
        self._names[folder] = "/".join(["", *names, ""])

    def _recalled(self, folder: str, session_id: str) -> Iterable[str]:
        return _names_of(session_id, self._names.get(folder, ""))


class FolderListing(FolderCache):
    """For finding the files of very many sessions. It takes more memory, looks a name up at once,
    and lists a folder again only after `expire`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._listed: set[str] = set()
        self._known = defaultdict[str, set[str]](set)
        self._by_id = defaultdict[tuple[str, str], list[str]](list)

    def expire(self) -> None:
        """Files may have been archived since the last listing."""
        self._listed = set()

    def find(self, disk: FileReader, folder: str, name: str, listed: set[str]) -> list[str]:
        return super().find(disk, folder, name, self._listed)

    def _remember(self, folder: str, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self._known[folder]]
        self._known[folder].update(new)
        for name in new:
            if session_id := _timed_id(name):
                self._by_id[folder, session_id].append(name)

    def _recalled(self, folder: str, session_id: str) -> Iterable[str]:
        return self._by_id.get((folder, session_id), ())


def family_files(
    disk: FileReader, layout: Layout, key: str, row: Row, cache: FolderCache | None = None
) -> list[str]:
    """The paths of a session's reset archives, rotated files and current transcript, oldest first.

    Only files that exist are named. One that may be another session's is left out.
    """
    folder, cache = layout.sessions(keys.agent_of(key)), cache or FolderCache()
    # OpenClaw's files do not say whose they are, so the row has to. A fork's first file links to
    # its parent's, and a branch from a checkpoint inherits its parent's ids too.
    has_parent = bool(row.parent_session_key or row.forked_from_parent or row.spawned_by)
    inherits_ids = has_parent and keys.name_of(key).startswith("dashboard:")
    family: dict[str, None] = {}
    seen: set[str] = set()
    listed: set[str] = set()

    def named(name: str, unowned_too: bool) -> Iterator[tuple[str, FirstLines]]:
        for path in cache.find(disk, folder, re.split(r"[/\\]", name)[-1], listed):
            if path not in seen and (opening := read_opening(disk, path)):
                is_own = opening.owner.session_key == key if opening.owner else unowned_too
                if is_own:
                    yield path, opening

    def add(found: list[tuple[str, FirstLines]]) -> None:
        lineage = []
        while found:
            path, (owner, parent, _) = found.pop()
            seen.add(path)
            lineage.append(path)
            if owner and owner.previous:
                found += named(owner.previous, unowned_too=True)
            if parent:
                found += named(parent, unowned_too=not has_parent)
        family.update(dict.fromkeys(reversed(lineage)))

    seen.add(current := layout.transcript(key, row))
    for session_id in row.usage_family_session_ids or ():
        if session_id != row.session_id:
            add(list(named(transcript_name(key, Row(session_id)), not inherits_ids)))
    if opening := read_opening(disk, current):
        add([(current, opening)])
    return list(family)


def conversations(disk: FileReader, family: Sequence[str]) -> dict[str, str]:
    """For each of a session's transcripts, the one that began its conversation, by their names.

    A reset begins a conversation. A rotation or a return goes on with that of its source.
    """
    origins: dict[str, str] = {}
    for path in family:
        name, opening = unarchived_name(path), read_opening(disk, path)
        parent = unarchived_name(last_part(opening.parent)) if opening and opening.parent else name
        origins[name] = origins.get(parent, parent)
    return origins


def unarchived_name(path: str) -> str:
    """A transcript's name, which stays the same when a reset archives it."""
    name = os.path.basename(path)
    named = _NAME.fullmatch(name)
    return name.removesuffix(named["archived"] or "") if named else name


def _names_of(session_id: str, names: str) -> Iterator[str]:
    end = 0
    while (at := names.find(session_id, end)) >= 0:
        end = names.index("/", at + 1)
        if _timed_id(name := names[names.rindex("/", 0, at + 1) + 1 : end]) == session_id:
            yield name


def _timed_id(name: str) -> str | None:
    """The session id in the name of an archived or time-prefixed transcript."""
    named = _NAME.fullmatch(name)
    return named["id"] if named and (named["made"] or named["archived"]) else None


def read_opening(disk: FileReader, path: str) -> FirstLines | None:
    try:
        with disk.opened(path, "read") as fd:
            first, _, rest = disk.read_at(fd, 0, _OPENING_BYTES).partition(b"\n")
    except FileNotFoundError:
        return None
    header, owner = parse_header(first.strip()), None
    entry = parse_entry(rest.partition(b"\n")[0])
    if entry and entry.custom_type == OWNER and jsontext.converts(entry.data, Owner):
        owner = msgspec.convert(entry.data, Owner)
    return FirstLines(owner, header.parent_session, header.id) if header else FirstLines(owner)
