"""Taking in a `sessions.json` that someone has edited under a running store."""

from collections.abc import Iterable, Mapping

import msgspec

from turnkeeper.storage.format.patches import RowPatch, read_facts


class Merge(msgspec.Struct, frozen=True):
    rows: dict[str, bytes | None]
    """What each row that the editor touched is now; `None` where it is deleted."""
    stale: list[str]
    """Rows that the editor saved an older copy of. Ours stand."""


def merge_edit(
    written: Mapping[str, bytes], edited: Mapping[str, bytes], unwritten: Iterable[RowPatch]
) -> Merge:
    """The editor's rows, with the patches since our last write on top."""
    rows: dict[str, bytes | None] = dict.fromkeys(key for key in written if key not in edited)
    stale: list[str] = []
    for key, theirs in edited.items():
        ours = written.get(key)
        if ours is None:
            rows[key] = theirs
        elif theirs == ours or msgspec.json.decode(theirs) == msgspec.json.decode(ours):
            continue
        elif 0 < (read_facts(theirs).updated_at or 0) < (read_facts(ours).updated_at or 0):
            stale.append(key)
        else:
            rows[key] = theirs
    for patch in unwritten:
        if patch.key in rows:
            rows[patch.key] = patch.applied_to(rows[patch.key])
    return Merge(rows, stale)
