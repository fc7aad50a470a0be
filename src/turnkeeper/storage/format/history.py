"""What a session has stored since one of its messages, across its transcripts. It blocks."""

from collections.abc import Iterator, Sequence

from turnkeeper.disk import FileReader
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.lineage import family_files, read_opening
from turnkeeper.storage.format.reader import read_tail_of
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import is_shown

MAX_ENTRIES = 20_000


def entries_after(
    reader: FileReader, layout: Layout, key: str, row: Row, after: str, attachments: bool = True
) -> list[Entry]:
    """Each shown entry once, in order. `after` is an entry's id, a session id, or "" for all."""

    def enough(tail: Sequence[Entry]) -> bool:
        return len(tail) > MAX_ENTRIES or any(entry.id == after for entry in tail)

    later: list[Entry] = []
    copies: Sequence[Entry] = ()
    for path in _newest_first(reader, layout, key, row):
        entries = read_tail_of(reader, path, enough, None, attachments).entries
        ids = [entry.id for entry in entries]
        if after and after not in ids and any(entry.replaces for entry in entries):
            after = _fork_point(reader, path, after, set(ids))
        # Entries that a rotation copied are read from the older file, which has all of them.
        opening = read_opening(reader, path)
        last_copy = opening.owner.copied_until if opening and opening.owner else None
        start = ids.index(last_copy) + 1 if last_copy in ids else 0
        known = set(ids)  # OpenClaw does not say what it copied.
        copies, later = (
            entries[:start],
            [*entries[start:], *(e for e in later if e.id not in known)],
        )
        if len(later) > MAX_ENTRIES and after not in ids[start:]:
            raise InvalidRequestError(
                f"Over {MAX_ENTRIES:,} entries came after that message. Read the history instead."
            )
        if after in ids[start:]:
            break
        if after in (row.session_id, opening and opening.session_id):
            return list(filter(is_shown, later))
    else:  # The oldest file's copies have no older source: it is a fork's parent, or is gone.
        later = [*copies, *later]
    ids = [entry.id for entry in later]
    if after and after not in ids:
        raise InvalidRequestError(f"Session {key!r} has no message {after!r}.")
    return list(filter(is_shown, later[ids.index(after) + 1 if after else 0 :]))


def _fork_point(reader: FileReader, path: str, entry_id: str, active: set[str]) -> str:
    """For an entry that an edit withdrew, its last ancestor that still stands; or else itself."""
    left = read_tail_of(
        reader, path, lambda tail: any(e.id in active for e in tail), entry_id, False
    )
    return next((entry.id for entry in reversed(left.entries) if entry.id in active), entry_id)


def _newest_first(reader: FileReader, layout: Layout, key: str, row: Row) -> Iterator[str]:
    """Most callers need only the current transcript, so the others are looked for late."""
    yield (current := layout.transcript(key, row))
    yield from (
        path for path in reversed(family_files(reader, layout, key, row)) if path != current
    )
