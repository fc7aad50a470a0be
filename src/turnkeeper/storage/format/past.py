"""The conversations that a session has left, by a reset, a rotation or going back. It blocks.

- A past is one branch of one of the session's own transcripts. Its id is the transcript's name and
  the branch's last entry, so it stays the same when the file is archived or grows.
- Each message is in the current conversation or in some past, unless an edit has withdrawn it.
  A branch that has nothing but what newer ones have is not a past.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from turnkeeper.disk import FileReader
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.index import Place, read_entry, read_links
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.lineage import conversations, family_files, unarchived_name
from turnkeeper.transcript.entries import Entry, epoch_ms
from turnkeeper.transcript.history import History, Location, Past, PastReason
from turnkeeper.transcript.tree import active_branch

_PREVIEW_CHARS = 240
_PREVIEW_MESSAGES = 10

_Identity = tuple[str, str]
"""An entry's id and time. Its copies have the same."""


def list_pasts(disk: FileReader, layout: Layout, key: str, row: Row) -> list[Past]:
    """Newest first."""
    return [past for past, _ in _pasts(disk, layout, key, row)]


def find_in_pasts(
    disk: FileReader, layout: Layout, key: str, row: Row, message_id: str
) -> Location | None:
    """Where the message is in the newest past that has it."""
    for past, ids in _pasts(disk, layout, key, row):
        if message_id in ids:
            return Location(past.id, ids[::-1].index(message_id))
    return None


def find_past(
    disk: FileReader, layout: Layout, key: str, row: Row, past_id: str
) -> tuple[str, str]:
    """A past's path and last entry. A file that is not the session's own is refused."""
    name, _, leaf_id = past_id.partition("/")
    for path in family_files(disk, layout, key, row):
        if leaf_id and unarchived_name(path) == name:
            return path, leaf_id
    raise no_such_past(key, past_id)


def no_such_past(key: str, past_id: str) -> InvalidRequestError:
    return InvalidRequestError(f"Session {key!r} has no past {past_id[:300]!r}.")


def _pasts(
    disk: FileReader, layout: Layout, key: str, row: Row
) -> Iterator[tuple[Past, list[str]]]:
    """Each past, newest first, with the ids of its shown entries."""
    files: dict[str, Sequence[Entry]] = {}
    for path in family_files(disk, layout, key, row):
        with suppress(FileNotFoundError), disk.opened(path, "read") as fd:
            files[path] = read_links(disk, fd, stamp.size) if (stamp := disk.stamp(fd)) else ()
    withdrawn, current = _withdrawn(disk, files), layout.transcript(key, row)
    covered: set[_Identity] = set()
    for path, links in reversed(files.items()):
        active = active_branch(links, whole=True).entries
        active_ids = {link.id for link in active}
        if path == current:
            covered.update(map(_identity, active))
        for branch in _branches(links, active, withdrawn[path], covered):
            shown = [link for link in branch if link.data]
            if own := [link for link in shown if _identity(link) not in covered]:
                reason: PastReason = "compact" if _identity(shown[-1]) in covered else "restore"
                if branch[-1].id not in active_ids:
                    reason = "navigate"
                elif read_name(path).kind == "reset":
                    reason = "reset"
                past_id = f"{unarchived_name(path)}/{branch[-1].id}"
                ended_at = epoch_ms(shown[-1].timestamp) or 0
                past = Past(past_id, reason, ended_at, len(shown), _preview(disk, path, own))
                yield past, [link.id for link in shown]
            covered.update(map(_identity, branch))


def _branches(
    links: Sequence[Entry], active: Sequence[Entry], withdrawn: set[str], covered: set[_Identity]
) -> Iterator[Sequence[Entry]]:
    """What stands of a file's active branch; then, newest first, the branch of each message that
    the caller has not added to `covered` by then.
    """
    cut = next((at for at, link in enumerate(active) if link.id in withdrawn), len(active))
    yield active[:cut]
    for link in reversed(links):
        is_standing = link.data and link.id not in withdrawn and link.append_mode != "side"
        if is_standing and _identity(link) not in covered:
            yield active_branch(links, whole=True, leaf_id=link.id).entries


def _withdrawn(disk: FileReader, files: dict[str, Sequence[Entry]]) -> dict[str, set[str]]:
    """For each file, the ids that edits withdrew: the old message, and all that followed it."""
    origins = conversations(disk, [*files])
    standing = defaultdict[str, dict[str, None]](dict)
    withdrawn = defaultdict[str, set[str]](set)
    for path, links in files.items():
        origin = origins[unarchived_name(path)]
        for at, link in enumerate(links):
            if link.replaces in withdrawn[origin]:  # A navigation may have gone back to it.
                ids = [each.id for each in links[:at]]
                withdrawn[origin].update(
                    ids[ids.index(link.replaces) :] if link.replaces in ids else ()
                )
            while link.replaces in standing[origin]:
                withdrawn[origin].add(standing[origin].popitem()[0])
            if link.data:
                standing[origin].setdefault(link.id)
    return {path: withdrawn[origins[unarchived_name(path)]] for path in files}


def _preview(disk: FileReader, path: str, links: Sequence[Entry]) -> str:
    with suppress(FileNotFoundError), disk.opened(path, "read") as fd:
        places = (Place(link.id, *link.data) for link in links[:_PREVIEW_MESSAGES])
        entries = filter(None, (read_entry(disk, fd, place, False) for place in places))
        texts = filter(None, (message.text for message in History([*entries]).messages))
        return " ".join(next(texts, "")[:_PREVIEW_CHARS].split())
    return ""


def _identity(link: Entry) -> _Identity:
    return link.id, link.timestamp
