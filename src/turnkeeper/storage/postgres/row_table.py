"""Writing rows, with all that they are sorted, counted and found by. All of this blocks.

- `save` is the only writer of `session_rows`. In the same transaction it keeps the columns that
  queries test, the totals in `row_counts`, and the look-ups in `row_links`.
- A turn changes no count and no link, so it writes only its row.
- A link is a hash of what a row is found by. A file's name is one, which is how `catalogue` finds
  the rows that lead to a transcript.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from turnkeeper.sessions import keys
from turnkeeper.sessions.inventory import names_of
from turnkeeper.sessions.limits import is_protected
from turnkeeper.sessions.listing import FAILED, searched_text
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.sql.connection import Sql, for_each_row, storable
from turnkeeper.storage.survey import stored_row

Group = Literal["archived", "protected", "synthetic", "personal"]
"""Rows are counted in these groups. Maintenance removes only from the last two."""

LinkKind = Literal["file", "id", "earlier id", "parent", "state", "peer"]

LARGEST = 2**62
DIRECT = ":direct:"

_COLUMNS = """version, label, data, row_group, archived, pinned_at, updated_at, searched_id,
searched_text, unindexed"""
_SAVE = f"""INSERT INTO session_rows (session_key, agent_id, {_COLUMNS}) VALUES {{}}
ON CONFLICT (session_key, agent_id) DO UPDATE SET ({_COLUMNS})
= ({", ".join(f"excluded.{name.strip()}" for name in _COLUMNS.split(","))})"""
_UNLINK = "DELETE FROM row_links WHERE link = ? AND session_key = ? AND agent_id = ?"
_COUNT = """INSERT INTO row_counts VALUES {} ON CONFLICT (agent_id, row_group, share)
DO UPDATE SET total = row_counts.total + excluded.total"""
_SHARES = 32
"""Each total is the sum of this many lines, so that nodes seldom wait for the same one."""
_UPGRADED_AT_ONCE = 1024


class RowChange(NamedTuple):
    key: str
    agent_id: str
    version: int
    before: bytes | None
    after: bytes | None


def save(sql: Sql, changes: Sequence[RowChange], writer: str = "") -> None:
    """Store these rows. Each `before` must be the row as it is stored. `writer` is a node's id."""
    lines, new_links, counts = [], [], Counter[tuple[str, Group]]()
    for key, agent_id, version, before, after in changes:
        old, new = (read_row(data) if data else None for data in (before, after))
        group = group_of(key, agent_id, new) if new else None
        lines.append((key, agent_id, version, *_columns(key, agent_id, after, new, group)))
        if old and new and _linked_fields(old) == _linked_fields(new):
            continue
        if old:
            counts[agent_id, group_of(key, agent_id, old)] -= 1
        if group:
            counts[agent_id, group] += 1
        had, has = _links(key, before, old), _links(key, after, new)
        new_links += [(each, key, agent_id) for each in has - had]
        for each in had - has:
            sql.execute(_UNLINK, (each, key, agent_id))
    for_each_row(sql, _SAVE, lines)
    for_each_row(sql, "INSERT INTO row_links VALUES {} ON CONFLICT DO NOTHING", new_links)
    share = zlib.crc32(writer.encode()) % _SHARES
    # In one order on every node, so that two that share a line cannot deadlock.
    for_each_row(sql, _COUNT, [(*name, share, n) for name, n in sorted(counts.items()) if n])


def upgrade(sql: Sql) -> None:
    """Save again each row of version 1, which has none of the columns, counts or links."""
    statement = """SELECT session_key, agent_id, version, data FROM session_rows
    WHERE (session_key, agent_id) > (?, ?) ORDER BY session_key, agent_id LIMIT ?"""
    last = ("", "")
    while page := sql.execute(statement, (*last, _UPGRADED_AT_ONCE)).fetchall():
        save(
            sql, [RowChange(key, agent, version, None, data) for key, agent, version, data in page]
        )
        last = page[-1][:2]
    sql.execute("ANALYZE session_rows, row_links")


def link(kind: LinkKind, name: str) -> int:
    """It is a SHA-256, so that SQL can work it out too."""
    digest = hashlib.sha256(f"{kind} {storable(name)}".encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


def group_of(key: str, agent_id: str, row: Row) -> Group:
    """The main session is `personal` here, because its name depends on a node's config."""
    if row.archived_at is not None:
        return "archived"
    if not key.startswith(f"agent:{agent_id}:") or is_protected(key, row, main_key=""):
        return "protected"
    return "synthetic" if keys.is_synthetic(key) else "personal"


def as_bigint(number: float | None) -> int:
    """A time or a count in the range of a column. Hand-edited rows may hold any number."""
    return int(max(min(number or 0, LARGEST), -LARGEST))


def _columns(
    key: str, agent_id: str, data: bytes | None, row: Row | None, group: Group | None
) -> tuple[object, ...]:
    """Those of `_COLUMNS` that follow the version."""
    is_searchable = key.startswith(f"agent:{agent_id}:")
    if row is None:
        return *[None] * 8, is_searchable
    return (
        row.label.encode() if row.label else None,
        data,
        group,
        group == "archived",
        max(as_bigint(row.pinned_at), 0),
        as_bigint(row.updated_at),
        storable(row.session_id.casefold()),
        storable(searched_text(key, row)),
        is_searchable,
    )


def _linked_fields(row: Row) -> tuple[object, ...]:
    """The fields that a row's links and its group depend on."""
    files = row.session_id, row.session_file, row.usage_family_session_ids
    parents = row.spawned_by, row.parent_session_key
    states = row.status in FAILED, row.paused_at, row.archived_at, row.pinned_at, row.chat_type
    return files, parents, states, row.compaction_checkpoints


def _links(key: str, data: bytes | None, row: Row | None) -> set[int]:
    if not (data and row):
        return set()
    links = {link("file", name) for name in names_of(stored_row(key, data, row, protected=False))}
    links.add(link("id", row.session_id))
    links.update(link("earlier id", each) for each in row.usage_family_session_ids or ())
    links.update(link("parent", each) for each in (row.spawned_by, row.parent_session_key) if each)
    if row.status in FAILED:
        links.add(link("state", "failed"))
    if row.paused_at is not None:
        links.add(link("state", "paused"))
    if DIRECT in key:
        links.add(link("peer", key.rpartition(":")[2]))
    return links
