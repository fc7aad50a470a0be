"""One pass of maintenance over one store: look, plan, carry out, report."""

from collections import Counter
from collections.abc import Collection, Container, Sequence
from functools import partial
from typing import Literal, Protocol

import msgspec

from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.inventory import Inventory, StoredRow
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.sessions.limits import Limits
from turnkeeper.sessions.maintenance import Occasion, Plan, Reason, plan_cleanup, shared_transcripts
from turnkeeper.storage.interface import Survey

Mode = Literal["enforce", "warn"]


class RowWriter(Protocol):
    """Changes rows, but none that is in use or has changed. Returns the keys that it changed."""

    async def remove(self, rows: Sequence[StoredRow], shared: Container[str]) -> Collection[str]:
        """Archive their transcripts, but for those that are `shared` with another row."""

    async def repoint(self, repairs: Sequence[tuple[StoredRow, str]]) -> Collection[str]: ...

    async def settle(self, keys: Collection[str]) -> None:
        """Wait for any move to a new transcript that these sessions have begun."""


class Artifacts(msgspec.Struct, frozen=True, rename="camel"):
    """The files that went for their age, archives included."""

    scanned_files: int
    removed_files: int
    freed_bytes: int
    older_than_ms: int | None


class DiskBudget(msgspec.Struct, frozen=True, rename="camel"):
    total_bytes_before: int
    total_bytes_after: int
    removed_files: int
    removed_entries: int
    freed_bytes: int
    max_bytes: int
    high_water_bytes: int
    over_budget: bool


class Report(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, kw_only=True):
    """What a clean-up removed from one store. Unless `applied`, what it would remove."""

    agent_id: str
    store_path: str
    mode: Mode
    dry_run: bool
    before_count: int
    after_count: int
    repaired: int
    missing: int
    dm_scope_retired: int
    model_run_pruned: int
    pruned: int
    capped: int
    unreferenced_artifacts: Artifacts
    disk_budget: DiskBudget | None
    would_mutate: bool
    applied: bool
    applied_count: int
    """How many rows there are now."""
    planned_rows: dict[str, Reason] = {}
    """By key; only when not `applied`."""
    planned_files: dict[str, Reason] = {}


class Sweep:
    def __init__(self, agent_id: str, survey: Survey, limits: Limits) -> None:
        self._agent_id, self._survey, self._limits = agent_id, survey, limits
        self._inventory = Inventory(())
        self._applied = False
        self.plan = Plan()

    async def prepare(self, occasion: Occasion, *, with_files: bool = True) -> None:
        survey, limits = self._survey, self._limits
        self._inventory = inventory = await survey.due(limits, occasion, with_files)
        self.plan = plan = await survey.off_loop(partial(plan_cleanup, inventory, limits, occasion))
        if plan.rows and not with_files:  # Rows that no limit applies to may share a transcript.
            rows = await survey.rows_naming({row.transcript for row, _ in plan.rows})
            plan.shared = await survey.off_loop(partial(shared_transcripts, rows))

    @property
    def has_more(self) -> bool:
        """Whether another sweep with the same survey may find more to remove."""
        return self._inventory.has_more

    async def carry_out(self, writer: RowWriter) -> None:
        """Apply the plan, and take out of it whatever had to be passed over."""
        plan, survey = self.plan, self._survey
        repaired = await writer.repoint(plan.repairs)
        plan.repairs = [repair for repair in plan.repairs if repair[0].key in repaired]
        removed = await writer.remove([row for row, _ in plan.rows], plan.shared)
        plan.rows = [removal for removal in plan.rows if removal[0].key in removed]
        if plan.files:
            # A new transcript is written before its row, so for a moment it looks like an orphan.
            await writer.settle({file.owner for file, _ in plan.files if file.owner})
            files, lent = self._inventory.files, self._inventory.lent
            now = Inventory(await survey.rows_naming({f.transcript for f in files}), files, lent)
            in_use = await survey.off_loop(now.references)
            plan.files = [removal for removal in plan.files if removal[0] not in in_use]
            retired = {row.transcript for row, _ in plan.rows}
            await survey.remove([file for file, _ in plan.files], retired)
        self._applied = True

    def report(self, mode: Mode, *, dry_run: bool) -> Report:
        plan, applied, age_ms = self.plan, self._applied, self._limits.age.ms
        reasons = Counter(reason for _, reason in plan.rows)
        before = len(self._inventory.rows) + self._inventory.other_rows
        expired = [file.size for file, reason in plan.files if reason == "age"]
        return Report(
            agent_id=self._agent_id,
            store_path=self._survey.location,
            mode=mode,
            dry_run=dry_run,
            before_count=before,
            after_count=before - len(plan.rows),
            repaired=len(plan.repairs),
            missing=reasons["missing"],
            dm_scope_retired=0,  # A change of `dmScope` retires nothing here.
            model_run_pruned=reasons["probe"],
            pruned=reasons["age"],
            capped=reasons["cap"],
            unreferenced_artifacts=Artifacts(
                len(self._inventory.files),
                len(expired),
                sum(expired),
                None if age_ms == float("inf") else round(age_ms),
            ),
            disk_budget=self._budget(),
            would_mutate=bool(plan.rows or plan.files or plan.repairs),
            applied=applied,
            applied_count=before - len(plan.rows) if applied else before,
            planned_rows={} if applied else {row.key: reason for row, reason in plan.rows},
            planned_files={} if applied else {file.name: reason for file, reason in plan.files},
        )

    def _budget(self) -> DiskBudget | None:
        plan, limits = self.plan, self._limits
        if limits.max_bytes is None:
            return None
        files = [file.size for file, reason in plan.files if reason == "budget"]
        rows = [row.size for row, reason in plan.rows if reason == "budget"]
        freed = sum(files) + sum(rows)
        return DiskBudget(
            total_bytes_before=plan.used_bytes,
            total_bytes_after=max(plan.used_bytes - freed, 0),
            removed_files=len(files),
            removed_entries=len(rows),
            freed_bytes=freed,
            max_bytes=limits.max_bytes,
            high_water_bytes=limits.target_bytes,
            over_budget=plan.used_bytes > limits.max_bytes,
        )


def chosen_agents(config: Config, agent_ids: Sequence[str] | None) -> list[str]:
    chosen = [name.strip().lower() for name in (config.agents if agent_ids is None else agent_ids)]
    for agent_id in chosen:
        if agent_id not in config.agents:
            known = ", ".join(config.agents)
            raise InvalidRequestError(f"There is no agent {agent_id!r}; there is {known}.")
    return chosen


def active_keys(key: str | None, config: Config, agent_id: str) -> set[str]:
    """The spellings of the key that `--active-key` spares. A bare key is taken as `agent_id`'s."""
    if not key:
        return set()
    is_full = key.strip().lower().startswith("agent:")
    return {key, canonical_key(key, config, None if is_full else agent_id)}
