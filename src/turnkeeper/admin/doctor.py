"""Checking a state directory and its database, and repairing the directory.

- Without `fix`, nothing is written, and it is safe beside a live runtime.
- With `fix`, the directory is locked, and whatever is changed is backed up first.
- The stores and the journal are repaired first, because the other checks need the directory open.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from turnkeeper.admin import offline, openclaw_return
from turnkeeper.admin.file_repairs import Repairs
from turnkeeper.admin.findings import Finding, Status
from turnkeeper.admin.journal_repairs import check_journal
from turnkeeper.admin.model_check import unusable_models
from turnkeeper.admin.row_repairs import modern_key, put_row, repointed
from turnkeeper.clock import Clock
from turnkeeper.config.load import load_config, resolve_state_dir
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError, InvalidRequestError
from turnkeeper.sessions.keys import name_of
from turnkeeper.storage.backups import back_up, back_up_file
from turnkeeper.storage.files import journal
from turnkeeper.storage.files.lifecycle import open_files, read_files
from turnkeeper.storage.files.state_lock import refuse_openclaw_databases
from turnkeeper.storage.files.storage import FileStorage
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.format.kinds import last_part
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.opening import require_postgres


async def examine(
    state_dir: str | os.PathLike[str] | None = None,
    *,
    fix: bool = False,
    database: str | None = None,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> list[Finding]:
    """Without `fix` this changes nothing, and is safe beside a live runtime.

    With it, raises `StateDirInUseError` under one. `database` stands for `storage.url`.
    """
    clock, disk = clock or Clock(), disk or Disk()
    config, findings = _config_of(resolve_state_dir(state_dir, os.environ))
    if database:
        config = replace(config, storage=replace(config.storage, url=database))
    if findings and database:  # Only the config says which schema to look in.
        findings.append(
            Finding("database", "note", "The database is checked once the config loads.")
        )
    elif config.storage.url:
        require_postgres()
        from turnkeeper.admin.database_check import check_database

        findings += await check_database(config.storage, clock, disk)
    findings += await unusable_models(config)
    if not disk.stamp(str(config.state_dir)):
        return findings
    repairs, layout = Repairs(config, clock, disk, fix=fix), Layout(config.state_dir)
    try:
        await disk.run(partial(refuse_openclaw_databases, disk, layout))
    except ConfigError as error:
        return [*findings, Finding("openclaw-database", "problem", str(error))]

    def before_opening() -> list[Finding]:
        with offline.sole_use(disk, config) if fix else nullcontext():
            found = [*(repairs.settings() if config.agents else ()), *repairs.stores()]
            found += (damage := check_journal(disk, layout, clock, fix=fix))
            return (
                found
                if damage and not fix
                else [*found, *_behind_journal(disk, layout, clock, fix)]
            )

    findings += await disk.run(before_opening)
    if not fix and any(
        finding.kind in ("damaged-store", "damaged-journal") for finding in findings
    ):
        return findings + await disk.run(lambda: list(repairs.transcripts()))
    # Opening applies the journal's patches, and finishes the moves that a crash cut short.
    async with (open_files if fix else read_files)(config, clock, disk) as storage:
        for agent_id, store in storage.stores.items():
            findings += await _check_rows(storage, agent_id, store, fix)
        findings += await disk.run(lambda: list(repairs.transcripts()))
        if fix and (left := await storage.journal.unretired()):
            names = tuple(name for _, name, _ in left)
            message = "Another process holds transcripts that their sessions have left."
            findings.append(Finding("journal", "problem", message, names))
        findings += openclaw_return.unanswered(await storage.unfinished_runs())
        findings += await disk.run(lambda: list(_before_going_back(storage)))
    return findings


def _config_of(state_dir: Path) -> tuple[Config, list[Finding]]:
    try:
        return load_config(state_dir), []
    except ConfigError as error:
        return offline.bare_config(state_dir, os.environ), [
            Finding("config", "problem", str(error))
        ]


def _behind_journal(disk: Disk, layout: Layout, clock: Clock, fix: bool) -> Iterator[Finding]:
    if not fix and offline.has_runtime(disk, layout):
        return
    status: Status = "fixed" if fix else "fixable"
    behind = _ask(disk, layout, "SELECT agent_id, count(*) FROM patches GROUP BY agent_id")
    for agent_id, count in behind:
        path = layout.store(agent_id)
        found = disk.read(path, "read-link") if fix else None
        backup = back_up(disk, path, found[0], clock.now_ms()) if found else None
        message = (
            f"{path} lacks {count} change(s) that are in the journal, where OpenClaw does not look."
        )
        yield Finding("journal", status, message, backup=backup)
    if moves := _ask(disk, layout, "SELECT file_name FROM retirements"):
        message = f"{len(moves)} transcript(s) were left by their sessions, but not yet closed."
        yield Finding("journal", status, message, tuple(name for (name,) in moves))


def _ask(disk: Disk, layout: Layout, statement: str) -> list[Any]:
    return journal.read(disk, layout, lambda database: database.execute(statement).fetchall())


async def _check_rows(
    storage: FileStorage, agent_id: str, store: Store, fix: bool
) -> list[Finding]:
    disk, folder = storage.disk, os.path.dirname(store.path)
    rows = {key: data for key, data in store.table.rows.items() if data.startswith(b"{")}
    # With a config that is refused, it is not known what the main session is called.
    renamed, misplaced = (
        _renamed(rows, agent_id, storage.config) if storage.config.agents else ({}, [])
    )
    moved = await disk.run(partial(_moved, rows, folder))
    backup = None
    if fix:
        await store.flush()
    if fix and (renamed or moved):
        now_ms = storage.clock.now_ms()
        backup = await disk.run(partial(back_up_file, disk, store.path, now_ms))
        for key in moved | renamed:
            put_row(store, key, None)
            put_row(store, renamed.get(key, key), moved.get(key, rows[key]))
        await store.flush()
    findings = []
    if renamed:
        message = f"{store.path} has {len(renamed)} key(s) in a form that nothing routes to."
        details = tuple(f"{old} -> {new}" for old, new in renamed.items())
        findings.append(
            Finding("legacy-key", "fixed" if fix else "fixable", message, details, backup)
        )
    if misplaced:
        message = f"{store.path} has key(s) that cannot be this agent's. Edit them by hand."
        findings.append(Finding("legacy-key", "problem", message, tuple(misplaced)))
    if moved:
        message = (
            f"{store.path} has {len(moved)} row(s) with paths into another directory, where "
            "OpenClaw would look for their history."
        ) + ("" if fix else " doctor --fix repoints them.")
        findings.append(Finding("moved-paths", "fixed" if fix else "note", message, (), backup))
    return findings


def _renamed(
    rows: Mapping[str, bytes], agent_id: str, config: Config
) -> tuple[dict[str, str], list[str]]:
    """The new key of each row that needs one, and why some cannot have one."""
    renamed, misplaced, taken = dict[str, str](), list[str](), set(rows)
    for key, data in rows.items():
        try:
            new = modern_key(key, data, agent_id, config)
        except InvalidRequestError as error:
            misplaced.append(str(error))
            continue
        if new != key:
            while new in taken:  # Both conversations are kept.
                new = f"agent:{agent_id}:legacy:{name_of(new)}"
            taken.add(renamed.setdefault(key, new))
    return renamed, misplaced


def _moved(rows: Mapping[str, bytes], folder: str) -> dict[str, bytes]:
    """Rows whose transcript is here, though they say that it is somewhere else."""
    moved = {}
    for key, data in rows.items():
        path = read_row(data).session_file or ""
        here = f"{folder}/{last_part(path)}"
        is_elsewhere = path != last_part(path) and os.path.realpath(path) != os.path.realpath(here)
        if is_elsewhere and os.path.exists(here):
            moved[key] = repointed(data, folder)
    return moved


def _before_going_back(storage: FileStorage) -> Iterator[Finding]:
    limits, now_ms = openclaw_return.openclaws_maintenance(storage.config), storage.clock.now_ms()
    for agent_id, store in storage.stores.items():
        rows = {key: read_row(data) for key, data in store.table.rows.items()}
        yield from openclaw_return.pruned_by_openclaw(agent_id, rows, limits, now_ms)
