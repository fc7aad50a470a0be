"""Finding the transcripts and rows that bear on a few, without reading all the others.

- A turn tells the catalogue nothing. A new or renamed transcript has no `kind`, and `catch_up`
  reads the first lines of those before anything is looked up.
- A transcript is linked to its own name and to each that it mentions: its parent, the one that it
  replaced, and the one that is named after its session id. `row_table` links rows likewise.
- With each file, `related` gives every file and row that leads to it. So a decision about that
  file is the same as it would be on the whole store.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import trio

from turnkeeper.sessions.inventory import ARCHIVES, StoredFile
from turnkeeper.sessions.keys import is_synthetic
from turnkeeper.storage.format.kinds import OPENING_BYTES, describe
from turnkeeper.storage.postgres import row_queries
from turnkeeper.storage.postgres.reader import ChunkReader
from turnkeeper.storage.postgres.row_table import link
from turnkeeper.storage.postgres.schema import CATALOGUING
from turnkeeper.storage.sql.connection import Sql, for_each_row, storable

OWNER_KINDS = ("synthetic", "unknown", "personal")
"""Whose a transcript is, by the session key that it names."""
ARCHIVES_OF = "transcripts WHERE folder = ? AND owner_kind = ? AND archived_at IS NOT NULL"

_SLICE = 250
_NEW = "SELECT id, folder, name FROM transcripts WHERE kind IS NULL ORDER BY id LIMIT ?"
# A transcript that is being renamed is not waited for, because that could deadlock.
_LOCK = "SELECT id, name FROM transcripts WHERE id = ANY(?) FOR UPDATE SKIP LOCKED"
_SAVE = """INSERT INTO transcripts
(id, folder, name, kind, name_link, owner, owner_kind, archived_at) VALUES {}
ON CONFLICT (id) DO UPDATE SET (kind, name_link, owner, owner_kind, archived_at)
= (excluded.kind, excluded.name_link, excluded.owner, excluded.owner_kind, excluded.archived_at)"""
_LINKED = """SELECT folder, name FROM transcript_links JOIN transcripts ON id = transcript
WHERE link = ANY(?)"""
_LONGEST_OWNER_CHARS = 600
"""More than a key can have, and less than an index refuses."""


class Related(NamedTuple):
    rows: dict[tuple[str, str], bytes]
    """By key and agent."""
    files: dict[str, list[StoredFile]]
    """By the path of their folder."""


async def catch_up(reader: ChunkReader) -> None:
    """Catalogue every transcript that was made or renamed before this call."""
    while not await reader.transact(partial(_catalogue_slice, reader)):
        await trio.lowlevel.checkpoint()


async def related(
    reader: ChunkReader, names: Iterable[str], *, with_parents: bool = False
) -> Related:
    """The transcripts of these names, their archives, and all that leads to any of them.

    `with_parents` adds those that they continue, which a removal may leave with no use.
    """
    found = Related({}, defaultdict(list))
    asked, seen = set[int](), set[tuple[str, str]]()
    links = {link("file", name) for name in names}

    def look_up(new: set[int]) -> list[tuple[str, str]]:
        found.rows.update(row_queries.by_link(sorted(new), reader.sql))
        return row_queries.for_any(reader.sql, _LINKED, sorted(new))

    while new := links - asked:
        asked |= new
        places = sorted({*await reader.run(partial(look_up, new))} - seen)
        seen.update(places)
        for folder, some in _by_folder(reader, places).items():
            for file in await describe_files(reader, folder, some):
                found.files[folder].append(file)
                links.update(link("file", name) for name in _family_names(file))
                links.update([link("file", file.parent)] if with_parents and file.parent else ())
                links.update([link("earlier id", file.session_id)] if file.session_id else ())
    return found


async def describe_files(
    reader: ChunkReader, folder: str, names: Sequence[str]
) -> list[StoredFile]:
    """Those of the named files that exist."""
    files: list[StoredFile] = []
    for start in range(0, len(names), _SLICE):
        await trio.lowlevel.checkpoint()
        files += await reader.run(
            partial(_described, reader, folder, names[start : start + _SLICE])
        )
    return files


def _catalogue_slice(reader: ChunkReader) -> bool:
    """Returns whether none is left."""
    sql: Sql = reader.sql
    sql.execute("SELECT pg_advisory_xact_lock(?)", (CATALOGUING,))
    if not (new := sql.execute(_NEW, (_SLICE,)).fetchall()):
        return True
    files = {
        (reader.stored_as(folder), file.name): file
        for folder, names in _by_folder(reader, [place for _, *place in new]).items()
        for file in _described(reader, folder, names)
    }
    names_now = dict(sql.execute(_LOCK, ([number for number, _, _ in new],)).fetchall())
    lines, links = [], list[tuple[int, int]]()
    for number, folder, name in new:
        if names_now.get(number) == name and (file := files.get((folder, name))):
            lines.append((number, folder, name, *_columns(file)))
            mentioned = {*_family_names(file), *filter(None, [file.parent])}
            links += [(link("file", each), number) for each in sorted(mentioned)]
    for_each_row(sql, _SAVE, lines)
    for_each_row(sql, "INSERT INTO transcript_links VALUES {} ON CONFLICT DO NOTHING", links)
    return len(lines) == len(new) < _SLICE


def _columns(file: StoredFile) -> tuple[object, ...]:
    owner = storable(file.owner)[:_LONGEST_OWNER_CHARS] if file.owner else None
    owner_kind = ("synthetic" if is_synthetic(owner) else "personal") if owner else "unknown"
    archived_at = file.since if file.kind in ARCHIVES else None
    return file.kind, link("file", file.transcript), owner, owner_kind, archived_at


def _family_names(file: StoredFile) -> list[str]:
    """The file's transcript, and those of the same session that it mentions."""
    snapshot_of = file.name.rpartition(".checkpoint.")[0] if file.kind == "checkpoint" else None
    stems = filter(None, (file.session_id, snapshot_of))
    return [*filter(None, (file.transcript, file.previous)), *(f"{stem}.jsonl" for stem in stems)]


def _described(reader: ChunkReader, folder: str, names: Sequence[str]) -> list[StoredFile]:
    reader.read_ahead(folder, names, OPENING_BYTES)
    return [file for name in names if (file := describe(reader, folder, name))]


def _by_folder(reader: ChunkReader, places: Iterable[Sequence[str]]) -> dict[str, list[str]]:
    """From stored folders and names, to the names in each folder's path."""
    names = defaultdict[str, list[str]](list)
    for folder, name in places:
        names[reader.path_of(folder)].append(name)
    return names
