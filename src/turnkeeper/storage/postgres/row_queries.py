"""Reading rows through the indexes that `row_table` keeps. All of this blocks.

`select` gives the answers that `Query.matches` and `Facts.rank` give in memory. A page and an
unfiltered total cost the same at any size, and a filter costs as much as it matches. Only a search
for words, or a pattern that starts with `*`, has the server look at every row of its agents.
"""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.listing import Listed, Listing, Query
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.postgres.row_table import DIRECT, LARGEST, Group, LinkKind, as_bigint, link
from turnkeeper.storage.sql.connection import Sql, storable

_AT_ONCE = 500
_RANK = "session_key, agent_id, pinned_at, updated_at"
_ORDER = "pinned_at DESC, updated_at DESC, session_key, agent_id"
_PAGE = f"""SELECT session_key, agent_id, data FROM (
    SELECT * FROM ({{}}) AS ranks ORDER BY {_ORDER} LIMIT ? OFFSET ?
) AS page JOIN session_rows USING (session_key, agent_id)
ORDER BY page.pinned_at DESC, page.updated_at DESC, session_key, agent_id"""
_HAS_LINK = (
    "(session_key, agent_id) IN (SELECT session_key, agent_id FROM row_links WHERE link = ?)"
)

_Condition = tuple[str, Sequence[object]]


def by_key(keys: Iterable[str], sql: Sql) -> dict[str, tuple[int, bytes | None]]:
    """Each session's version and row. One that was lately deleted has a version and no row."""
    statement = """SELECT session_key, agent_id, version, data FROM session_rows
    WHERE session_key = ANY(?)"""
    found = for_any(sql, statement, keys)
    return {key: (version, data) for key, agent, version, data in found if agent == agent_of(key)}


def by_link(links: Iterable[int], sql: Sql) -> dict[tuple[str, str], bytes]:
    """The rows that have any of these links, by key and agent."""
    statement = """SELECT session_key, agent_id, data FROM row_links
    JOIN session_rows USING (session_key, agent_id) WHERE link = ANY(?)"""
    return {(key, agent_id): data for key, agent_id, data in for_any(sql, statement, links)}


def counts(sql: Sql) -> Counter[tuple[str, Group]]:
    """How many rows each agent has in each group, where it has any."""
    statement = "SELECT agent_id, row_group, sum(total)::bigint FROM row_counts GROUP BY 1, 2"
    found = sql.execute(statement).fetchall()
    return Counter({(agent_id, group): total for agent_id, group, total in found if total})


def select(query: Query, sql: Sql) -> Listing:
    totals = Counter[str]()
    for (agent_id, group), count in counts(sql).items():
        is_wanted = query.agent_ids is None or agent_id in query.agent_ids
        if is_wanted and (group == "archived") == query.archived:
            totals[agent_id] += count
    if not totals:
        return Listing([], 0)
    filters = [*_conditions(query)]
    where, given = _all_of([("archived = ?", [query.archived]), *filters])
    matching, with_agents = f"session_rows WHERE agent_id = ANY(?) AND {where}", [[*totals], *given]
    offset, limit = as_bigint(query.offset), LARGEST if query.limit is None else query.limit
    if filters:
        # `+ 0` keeps the planner from walking all rows in order, in the hope of early matches.
        columns = "session_key, agent_id, pinned_at + 0 AS pinned_at, updated_at"
        ranks, parameters = f"SELECT {columns} FROM {matching}", with_agents
    else:
        first = f"""SELECT * FROM (SELECT {_RANK} FROM session_rows WHERE agent_id = ? AND {where}
        ORDER BY pinned_at DESC, updated_at DESC, session_key LIMIT ?) AS of_agent"""
        ranks, end = " UNION ALL ".join([first] * len(totals)), as_bigint(offset + limit)
        parameters = [each for agent_id in totals for each in (agent_id, *given, end)]
    paging = (*parameters, as_bigint(limit), offset)
    page = sql.execute(_PAGE.format(ranks), paging).fetchall() if limit else []
    seen = offset + len(page) if page else 0
    if len(page) < limit and (page or not offset):
        total = seen
    elif filters:
        (total,) = sql.execute(f"SELECT count(*) FROM {matching}", with_agents).fetchone()
    else:
        total = totals.total()
    listed = [Listed(key, agent_id, read_row(data)) for key, agent_id, data in page]
    return Listing(listed, max(total, seen))


def keys_matching(agent_id: str, pattern: str, sql: Sql) -> list[str]:
    where, given = _all_of(_pattern_conditions(pattern))
    statement = f"""SELECT session_key FROM session_rows
    WHERE agent_id = ? AND data IS NOT NULL AND {where} ORDER BY session_key"""
    return [key for (key,) in sql.execute(statement, (storable(agent_id), *given)).fetchall()]


def rows_below(keys: Collection[str], sql: Sql) -> list[Listed]:
    found = by_link([link("parent", key) for key in keys], sql)
    return [Listed(key, agent_id, read_row(data)) for (key, agent_id), data in found.items()]


def label_holder(agent_id: str, label: str, sql: Sql) -> str | None:
    statement = "SELECT session_key FROM session_rows WHERE label = ? AND agent_id = ?"
    found = sql.execute(statement, (label.encode(errors="surrogatepass"), agent_id)).fetchone()
    return found[0] if found else None


def for_any(sql: Sql, statement: str, values: Iterable[object]) -> list[Any]:
    """Run `statement`, whose one parameter is an array, for a few hundred `values` at a time."""
    every = list(values)
    some = (every[start : start + _AT_ONCE] for start in range(0, len(every), _AT_ONCE))
    return [row for each in some for row in sql.execute(statement, (each,)).fetchall()]


def range_of(prefix: str) -> tuple[str, str]:
    """The texts that start with `prefix` are from the first of these up to before the second."""
    prefix = storable(prefix)
    if not (stem := prefix.rstrip(chr(sys.maxunicode))):
        return prefix, prefix + chr(sys.maxunicode) * 8
    following = ord(stem[-1]) + 1
    return prefix, stem[:-1] + chr(0xE000 if following == 0xD800 else following)


def _conditions(query: Query) -> Iterator[_Condition]:
    if query.keys is not None:
        yield "session_key = ANY(?)", [[storable(key) for key in query.keys]]
    if query.label:
        yield "label = ?", [query.label.encode(errors="surrogatepass")]
    linked: dict[LinkKind, str | None] = {
        "id": query.session_id,
        "parent": query.spawned_by,
        "state": query.state,
    }
    yield from ((_HAS_LINK, [link(kind, name)]) for kind, name in linked.items() if name)
    if since := as_bigint(query.updated_since):
        # Two ranges of the index that has the rows in order.
        is_recent = "updated_at >= ?"
        yield f"(pinned_at > 0 AND {is_recent} OR pinned_at = 0 AND {is_recent})", [since, since]
    if query.key_pattern:
        yield from _pattern_conditions(query.key_pattern)
    if words := (wanted := storable(query.search or "").casefold()).split():
        has_words = " AND ".join(["strpos(searched_text, ?) > 0"] * len(words))
        yield f"(strpos(searched_id, ?) > 0 OR {has_words})", [wanted, *words]


def _pattern_conditions(pattern: str) -> Iterator[_Condition]:
    prefix, ending = pattern.partition("*")[0], pattern.rpartition("*")[2]
    escaped = re.sub(r"[%_!]", r"!\g<0>", storable(pattern))
    yield "session_key LIKE ? ESCAPE '!'", [escaped.replace("*", "%")]
    if prefix:
        yield "session_key >= ? AND session_key < ?", [*range_of(prefix)]
    elif DIRECT in ending:
        yield _HAS_LINK, [link("peer", ending.rpartition(":")[2])]


def _all_of(conditions: Iterable[_Condition]) -> _Condition:
    tests, parameters = zip(*conditions, strict=True)
    return " AND ".join(tests), [each for some in parameters for each in some]
