"""What maintenance removes. One pure plan serves dry run, warn and enforce.

- A protected or busy row is never removed, and neither is a file that a remaining row leads to.
- A default limit never removes a person's conversation. Only a limit in the config does.
- Limits apply in this order: missing transcripts, probes, age, the cap, then the disk budget.
- For the budget, files go before rows, and a person's data goes after all synthetic data.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Literal

import msgspec

from turnkeeper.sessions.inventory import (
    ARCHIVES,
    BudgetStep,
    Inventory,
    StoredFile,
    StoredRow,
    names_of,
)
from turnkeeper.sessions.keys import is_synthetic
from turnkeeper.sessions.limits import PROBE_AGE_MS, Limits, is_probe

Reason = Literal["missing", "probe", "age", "cap", "budget"]


class Occasion(msgspec.Struct, frozen=True, kw_only=True):
    now_ms: int
    busy: Collection[str] = ()
    """The keys that are running, and the caller's own."""
    on_demand: bool = True
    """False after a write. The cap then waits for its high-water mark, and files that no row
    leads to are removed only for the disk budget."""
    fix_missing: bool = False

    def cap_trigger(self, limits: Limits, is_capping: bool) -> int:
        """The count of rows from which the cap applies."""
        return limits.cap + 1 if self.on_demand or is_capping else limits.high_water

    def may_remove(self, row: StoredRow) -> bool:
        return not row.protected and row.key not in self.busy


class Plan(msgspec.Struct):
    rows: list[tuple[StoredRow, Reason]] = []
    """Their transcripts become archives, unless they are among `files` too."""
    files: list[tuple[StoredFile, Reason]] = []
    shared: set[str] = set()
    """Transcripts that several rows name, which stay where they are."""
    repairs: list[tuple[StoredRow, str]] = []
    """Each row whose transcript is missing, with the file that is named after its session id."""
    counted: set[str] = set()
    """The keys that use up the cap afterwards."""
    used_bytes: int = 0
    """The bytes that remain after the other limits. The disk budget is compared with this."""


def plan_cleanup(inventory: Inventory, limits: Limits, occasion: Occasion) -> Plan:
    planner = _Planner(inventory, limits, occasion)
    if occasion.fix_missing:
        planner.fix_missing()
    planner.limit_rows()
    if inventory.files:
        planner.limit_files()
    if planner.plan.rows:
        planner.plan.shared = shared_transcripts(inventory.rows)
    return planner.plan


def shared_transcripts(rows: Iterable[StoredRow]) -> set[str]:
    """The transcripts that several of these rows name."""
    uses = Counter(row.transcript for row in rows)
    return {name for name, count in uses.items() if count > 1}


class _Planner:
    def __init__(self, inventory: Inventory, limits: Limits, occasion: Occasion) -> None:
        self._inventory, self._limits, self._occasion = inventory, limits, occasion
        self.plan = Plan()
        self._removable = {row.key: row for row in inventory.rows if occasion.may_remove(row)}

    def fix_missing(self) -> None:
        found = {file.name: file for file in self._inventory.files if file.kind == "transcript"}
        for row in self._inventory.rows:
            file, by_id = found.get(row.transcript), found.get(f"{row.session_id}.jsonl")
            if file is None and by_id and row.key not in self._occasion.busy:
                self.plan.repairs.append((row, by_id.name))
            elif row.key in self._removable and (file is None or file.blank):
                self._remove(row, "missing")

    def limit_rows(self) -> None:
        limits, now_ms = self._limits, self._occasion.now_ms
        counted, others = self._counted(), self._inventory.other_capped
        trigger = self._occasion.cap_trigger(limits, self._inventory.is_capping)
        if pressed := len(counted) + others >= trigger:
            for row in counted:
                if is_probe(row.key) and now_ms - (row.updated_at or now_ms) > PROBE_AGE_MS:
                    self._remove(row, "probe")
        for row in list(self._removable.values()):
            if limits.age.is_past(row.updated_at, now_ms, personal=not is_synthetic(row.key)):
                self._remove(row, "age")
        if pressed:
            counted = self._counted()
            excess = max(len(counted) + others - limits.cap, 0)
            for row in islice(_in_order_of_going(counted), excess):
                self._remove(row, "cap")
        self.plan.counted = {row.key for row in counted if row.key in self._removable}

    def limit_files(self) -> None:
        files = _Files(self._inventory, self.plan)
        for file in files.loose():
            if self._has_expired(file, files):
                files.remove(file, "age")
        for row, _ in self.plan.rows:
            files.release(row)  # After the ages above, because these rows' archives are new.
        self.plan.used_bytes = files.used_bytes
        limits, step = self._limits, self._inventory.budget_step
        bound = limits.target_bytes if step else limits.max_bytes or math.inf
        if files.used_bytes > bound:
            for _ in self._free_space(files, step or BudgetStep()):
                if files.used_bytes <= limits.target_bytes:
                    break

    def _has_expired(self, file: StoredFile, files: "_Files") -> bool:
        archived = file.kind in ARCHIVES
        owner = files.owner(file)
        if archived:  # An archive with no known owner is treated as a person's.
            personal = not (owner and is_synthetic(owner))
        else:
            is_persons = not is_synthetic(owner) if owner else file.torn
            personal = file.kind == "transcript" and is_persons
        age = self._limits.reset_age if file.kind == "reset" else self._limits.age
        is_due = archived or self._occasion.on_demand
        return is_due and age.is_past(file.since, self._occasion.now_ms, personal=personal)

    def _free_space(self, files: "_Files", step: BudgetStep) -> Iterator[None]:
        """Yields after each removal. Files go before rows, and what is a person's goes last."""
        for personal in step.rounds:
            for file in files.loose():
                is_next = file.since <= step.files_until
                if file.size and is_next and (personal or not files.is_history(file)):
                    files.remove(file, "budget")
                    yield
            rows = (row for row in self._removable.values() if is_synthetic(row.key) != personal)
            for row in _in_order_of_going(rows):
                self._remove(row, "budget")
                for file in files.release(row):
                    files.remove(file, "budget")
                yield

    def _counted(self) -> list[StoredRow]:
        return [row for row in self._removable.values() if self._limits.caps(row.key)]

    def _remove(self, row: StoredRow, reason: Reason) -> None:
        del self._removable[row.key]
        self.plan.counted.discard(row.key)
        self.plan.rows.append((row, reason))


class _Files:
    """The files as they are after each removal."""

    def __init__(self, inventory: Inventory, plan: Plan) -> None:
        self._plan, self._references = plan, inventory.references()
        self.used_bytes = sum(file.size for file in inventory.files)
        self._left = {file.name: file for file in inventory.files if file.kind != "other"}
        self._archives = {file.name for file in inventory.files if file.kind in ARCHIVES}
        for name in self._archives:  # An archive keeps the transcript that it continues.
            self._references.add([self._left[name].parent])
        self._keys_by_id = {id_: row.key for row in inventory.rows for id_ in row.earlier_ids}
        self._keys_by_name = {file.transcript: file.owner for file in inventory.files if file.owner}
        self._queue: list[tuple[int, str]] = []

    def owner(self, file: StoredFile) -> str | None:
        by_name = self._keys_by_name.get(file.transcript)
        return by_name or self._keys_by_id.get(file.session_id or "")

    def is_history(self, file: StoredFile) -> bool:
        """Whether a person can still read and search it through their session."""
        owner = self.owner(file)
        return file.kind == "reset" and owner is not None and not is_synthetic(owner)

    def loose(self) -> Iterator[StoredFile]:
        """The unreferenced files, oldest first, including any that a removal leaves so."""
        self._queue = []
        for file in self._left.values():
            if file not in self._references:
                heapq.heappush(self._queue, (file.since, file.name))
        while self._queue:
            if found := self._left.get(heapq.heappop(self._queue)[1]):
                yield found

    def release(self, row: StoredRow) -> list[StoredFile]:
        """Take the row away, and return the files that only it led to."""
        self.used_bytes -= row.size
        return [file for file in self._references.drop(names_of(row)) if file.name in self._left]

    def remove(self, file: StoredFile, reason: Reason) -> None:
        del self._left[file.name]
        self.used_bytes -= file.size
        self._plan.files.append((file, reason))
        if file.name in self._archives:
            for freed in self._references.drop([file.parent]):
                heapq.heappush(self._queue, (freed.since, freed.name))


def _in_order_of_going(rows: Iterable[StoredRow]) -> Iterator[StoredRow]:
    """Synthetic rows first, and the oldest first. One `sorted` would hold up every other thread."""
    queue: list[tuple[bool, int, str, StoredRow]] = []
    for row in rows:
        heapq.heappush(queue, (not is_synthetic(row.key), row.updated_at or 0, row.key, row))
    while queue:
        yield heapq.heappop(queue)[3]
