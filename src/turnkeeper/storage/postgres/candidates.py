"""Choosing the rows and files that maintenance may remove, in the order that they would go.

`sessions/maintenance.py` decides what goes. This only has to offer it at least that, and nothing
ahead of its turn. Each call goes on from where the last stopped, so one that has to stay is offered
once. All of this blocks.
"""

import math
from typing import NamedTuple

from turnkeeper.sessions.inventory import BudgetStep
from turnkeeper.sessions.limits import PROBE_AGE_MS, PROBE_PREFIX, Limits
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.postgres import row_queries
from turnkeeper.storage.postgres.catalogue import ARCHIVES_OF, OWNER_KINDS
from turnkeeper.storage.postgres.reader import WITH_LAST_PIECE
from turnkeeper.storage.postgres.row_table import LARGEST, Group, as_bigint, group_of
from turnkeeper.storage.sql.connection import Sql

PART_SIZE = 1000
"""How many rows, and how many files, a pass after a write takes at a time."""
_PAGE_ROWS = 250
_START = (-LARGEST - 1, "")

_OLDEST_ROWS = """SELECT updated_at, session_key, data FROM session_rows
WHERE agent_id = ? AND row_group = '{}' AND archived = false AND pinned_at = 0
AND updated_at >= ? AND (updated_at, session_key) > (?, ?)
ORDER BY updated_at, session_key LIMIT ?"""
_OLD_PROBES = """SELECT session_key, data FROM session_rows
WHERE agent_id = ? AND session_key > ? AND session_key < ? AND row_group = 'synthetic'
AND updated_at + 0 BETWEEN 1 AND ? ORDER BY session_key LIMIT ?"""
_OLD_ARCHIVES = f"""SELECT archived_at, name FROM {ARCHIVES_OF}
AND archived_at < ? AND (archived_at, name) > (?, ?) ORDER BY archived_at, name LIMIT ?"""
_HAS_NO_ROW = "NOT EXISTS (SELECT FROM row_links WHERE link = name_link AND agent_id = ?)"
_WITHOUT_ROWS = f"""SELECT name FROM transcripts WHERE folder = ? AND archived_at IS NULL
AND (? OR owner_kind <> 'personal' OR kind <> 'transcript') AND {_HAS_NO_ROW}"""
_LOOSE = f"""SELECT since, name FROM (
    SELECT archived_at AS since, name FROM transcripts WHERE folder = ? AND archived_at IS NOT NULL
    AND (? OR owner_kind <> 'personal' OR kind <> 'reset')
    UNION ALL SELECT coalesce(written_at, 0), name FROM {WITH_LAST_PIECE}
    WHERE folder = ? AND archived_at IS NULL AND {_HAS_NO_ROW}
) AS loose WHERE (since, name) > (?, ?) ORDER BY since, name LIMIT ?"""


class Part(NamedTuple):
    rows: dict[str, bytes]
    file_names: list[str]
    has_more: bool
    budget_step: BudgetStep | None = None


class Candidates:
    """For one pass over one agent's store. `folder` is as it is stored."""

    def __init__(self, agent_id: str, folder: str, main_key: str) -> None:
        self._agent_id, self._folder, self._main_key = agent_id, folder, main_key
        self._prefix = f"agent:{agent_id}:"
        self._read_up_to: dict[tuple[str, str], tuple[int, str]] = {}
        """The time and name at which each kind of candidate has stopped."""
        self.is_capping = False
        """See `Inventory`."""

    def count_capped(self, limits: Limits, occasion: Occasion | None, sql: Sql) -> int:
        """How many rows use up the cap.

        The main row and the `occasion`'s busy ones do not. They are looked up only if the count
        is past the cap with them.
        """
        counts, groups = row_queries.counts(sql), _capped_groups(limits)
        capped = sum(counts[self._agent_id, group] for group in groups)
        if occasion is None or capped <= limits.cap:
            return capped
        keys = (key for key in self._spared(occasion) if key.startswith(self._prefix))
        spared = row_queries.by_key(sorted(keys), sql).items()
        return capped - sum(
            group_of(key, self._agent_id, read_row(data)) in groups
            for key, (_, data) in spared
            if data
        )

    def by_age_and_cap(
        self, limits: Limits, occasion: Occasion, with_files: bool, sql: Sql
    ) -> Part:
        most = LARGEST if occasion.on_demand else PART_SIZE
        rows = self._rows(limits, occasion, most, sql)
        names = self._old_files(limits, occasion, most, sql) if with_files else []
        return Part(rows, names, has_more=len(rows) >= most or len(names) >= most)

    def for_budget(self, sql: Sql) -> Part:
        """The next part in the budget's order: loose files and then rows, people's last."""
        folder, agent_id = self._folder, self._agent_id
        for group in ("synthetic", "personal"):
            personal, place = group == "personal", ("loose files", group)
            given = (folder, personal, folder, agent_id, *self._read_up_to.get(place, _START))
            if files := sql.execute(_LOOSE, (*given, PART_SIZE)).fetchall():
                self._read_up_to[place] = files[-1]
                step = BudgetStep((personal,), files_until=files[-1][0])
                return Part({}, [name for _, name in files], True, step)
            if rows := self._with_oldest(
                {}, ("budget", group), PART_SIZE, -math.inf, PART_SIZE, sql
            ):
                return Part(rows, [], True, BudgetStep((personal,)))
        return Part({}, [], has_more=False)

    def _spared(self, occasion: Occasion) -> set[str]:
        return {*occasion.busy, self._prefix + self._main_key}

    def _rows(self, limits: Limits, occasion: Occasion, most: int, sql: Sql) -> dict[str, bytes]:
        """Those that are past their age, and as many of the oldest as the cap would take."""
        capped = self.count_capped(limits, occasion, sql)
        self.is_capping = capped >= occasion.cap_trigger(limits, self.is_capping)
        excess = capped - limits.cap if self.is_capping else 0
        rows = self._old_probes(occasion.now_ms, most, sql) if excess else {}
        expired_before = occasion.now_ms - limits.age.ms
        for group in ("synthetic", "personal"):
            is_capped = excess and group in _capped_groups(limits)
            count = excess + len(self._spared(occasion)) if is_capped else 0
            before = expired_before if group == "synthetic" or limits.age.written else -math.inf
            if len(rows) < most and (len(rows) < count or before > -math.inf):
                rows = self._with_oldest(rows, ("limits", group), count, before, most, sql)
        return rows

    def _old_probes(self, now_ms: int, most: int, sql: Sql) -> dict[str, bytes]:
        start, end = row_queries.range_of(self._prefix + PROBE_PREFIX)
        _, last = self._read_up_to.get(("probes", ""), (0, start))
        given = (self._agent_id, last, end, now_ms - PROBE_AGE_MS - 1, most)
        if page := sql.execute(_OLD_PROBES, given).fetchall():
            self._read_up_to["probes", ""] = (0, page[-1][0])
        return dict(page)

    def _with_oldest(
        self,
        found: dict[str, bytes],
        place: tuple[str, str],
        count: int,
        before: float,
        most: int,
        sql: Sql,
    ) -> dict[str, bytes]:
        """`found` with a group's next rows: up to `count`, and any that were updated `before`."""
        rows, statement = dict(found), _OLDEST_ROWS.format(place[1])
        while True:
            last = self._read_up_to.get(place, _START)
            page = sql.execute(statement, (self._agent_id, last[0], *last, _PAGE_ROWS)).fetchall()
            for updated_at, key, data in page:
                if len(rows) >= most or (len(rows) >= count and updated_at >= before):
                    return rows
                rows[key], self._read_up_to[place] = data, (updated_at, key)
            if len(page) < _PAGE_ROWS:
                return rows

    def _old_files(self, limits: Limits, occasion: Occasion, most: int, sql: Sql) -> list[str]:
        """The archives that may be past their age; on demand also the files that no row names."""
        names: list[str] = []
        ages = (limits.age, limits.reset_age)
        for kind in OWNER_KINDS:
            applying = (age.ms for age in ages if age.written or kind != "personal")
            before, place = occasion.now_ms - min(applying, default=math.inf), ("archives", kind)
            given = (self._folder, kind, as_bigint(before), *self._read_up_to.get(place, _START))
            if page := sql.execute(_OLD_ARCHIVES, (*given, most - len(names))).fetchall():
                self._read_up_to[place] = page[-1]
                names += [name for _, name in page]
        if occasion.on_demand:
            found = sql.execute(_WITHOUT_ROWS, (self._folder, limits.age.written, self._agent_id))
            names += [name for (name,) in found.fetchall()]
        return names


def _capped_groups(limits: Limits) -> tuple[Group, ...]:
    return ("synthetic", "personal") if limits.cap_written else ("synthetic",)
