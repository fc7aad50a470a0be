"""Which entries of a transcript are on its active branch."""

from collections.abc import Sequence

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.transcript.entries import Entry

_ROOT = -1
_UNREAD = -2  # Somewhere in the part of the file before the entries at hand.
_TYPES_THAT_MOVE_THE_LEAF = frozenset(
    {
        "message",
        "model_change",
        "thinking_level_change",
        "custom",
        "custom_message",
        "compaction",
        "branch_summary",
        "label",
        "session_info",
    }
)


class Branch(msgspec.Struct, frozen=True):
    """A path through the tree, oldest first."""

    entries: Sequence[Entry] = ()
    reaches_root: bool = True
    orphans: Sequence[str] = ()
    """Entries whose parent is not before them in the file. Each is read as following the leaf."""


def active_branch(entries: Sequence[Entry], *, whole: bool, leaf_id: str | None = None) -> Branch:
    """The branch of a file's entries, or as much of it as lies in the file's last entries.

    A parent always comes before its child, so that no damage can make a loop.
    """
    unknown = None if whole else _UNREAD
    places: dict[str | None, int] = {None: _ROOT}
    parents: dict[int, int] = {}
    orphans: list[str] = []
    leaf = _ROOT if whole else _UNREAD
    cursor: object = UNSET  # The id that OpenClaw's next append names as its parent.
    for at, entry in enumerate(entries):
        if entry.type == "session":
            continue
        if entry.type == "leaf":
            follows = entry.target_id if entry.append_parent_id is UNSET else entry.append_parent_id
            target = places.get(entry.target_id, unknown)
            if target is not None and places.get(follows, unknown) is not None:
                leaf, cursor = target, follows
            places[entry.id] = leaf
            continue
        aside = entry.append_mode == "side"
        if entry.parent_id is UNSET or (entry.parent_id == cursor and not aside):
            parents[at] = leaf
        elif (parent := places.get(entry.parent_id, unknown)) is not None:
            parents[at] = parent
        else:
            parents[at] = leaf
            orphans.append(entry.id)
        places[entry.id], cursor = at, entry.id
        if not aside and entry.type in _TYPES_THAT_MOVE_THE_LEAF:
            leaf = at

    path: list[Entry] = []
    at = leaf if leaf_id is None else places.get(leaf_id, _UNREAD)
    while at >= 0:
        path.append(entries[at])
        at = parents[at]
    return Branch(path[::-1], at == _ROOT, orphans)


def chained(entries: Sequence[Entry]) -> list[Entry]:
    """`entries` as one branch of a new file. Ids, and fields that we do not know, are kept."""
    chain: list[Entry] = []
    for entry in entries:
        parent_id = chain[-1].id if chain else None
        if entry.parent_id != parent_id or entry.append_mode:
            fields: dict[str, object] = {**jsontext.decode(entry.line, jsontext.RAW_OBJECT)}
            fields |= {"id": entry.id, "parentId": parent_id}
            fields.pop("appendMode", None)
            if fields.pop("firstKeptEntryIndex", None):
                fields["firstKeptEntryId"] = entry.first_kept_entry_id
            entry = replace(entry, parent_id=parent_id, append_mode=None)
            entry.stored_as(jsontext.encode(fields))
        chain.append(entry)
    return chain
