"""Maintenance with no runtime: a dry run, and the clean-up of one store named by its path."""

import logging
import os
from collections.abc import AsyncIterator, Collection, Container, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.files import absolute_path
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError, SessionBusyError
from turnkeeper.runtime.background.maintenance.sweep import (
    Mode,
    Report,
    Sweep,
    active_keys,
    chosen_agents,
)
from turnkeeper.sessions.inventory import StoredRow
from turnkeeper.sessions.limits import Limits
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.storage.files.lifecycle import open_files, read_files
from turnkeeper.storage.files.lock import LockFactory
from turnkeeper.storage.files.state_lock import refuse_beside_openclaw
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.files.survey import FileSurvey
from turnkeeper.storage.format.layout import Layout, archive_path
from turnkeeper.storage.format.patches import RowPatch
from turnkeeper.storage.interface import Storage

logger = logging.getLogger(__name__)


async def preview_cleanup(
    storage: Storage,
    *,
    agent_ids: Sequence[str] | None = None,
    enforce: bool = False,
    active_key: str | None = None,
    fix_missing: bool = False,
) -> Sequence[Report]:
    """A dry run on what `read_storage` yields. It is safe beside a live runtime."""
    config, running, reports = storage.config, await _running(storage), []
    for agent_id in chosen_agents(config, agent_ids):
        busy = running | active_keys(active_key, config, agent_id)
        sweep = Sweep(agent_id, storage.survey(agent_id), _limits(config))
        await sweep.prepare(
            Occasion(now_ms=storage.clock.now_ms(), busy=busy, fix_missing=fix_missing)
        )
        reports.append(sweep.report(_mode(config, enforce), dry_run=True))
    return reports


async def cleanup_store(
    path: str | os.PathLike[str],
    config: Config,
    *,
    dry_run: bool = False,
    enforce: bool = False,
    active_key: str | None = None,
    fix_missing: bool = False,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> Report:
    """Apply the limits of `config` to the store at `path`, which may be anywhere.

    Raises `StateDirInUseError` if it would have to write under a live runtime.
    """
    clock, disk, mode = clock or Clock(), disk or Disk(), _mode(config, enforce)
    apply = mode == "enforce" and not dry_run
    opened = _open_store(absolute_path(path, config.environ), config, clock, disk, apply)
    async with opened as (agent_id, store, survey, running):
        busy = running | active_keys(active_key, config, agent_id)
        sweep = Sweep(agent_id, survey, _limits(config))
        await sweep.prepare(Occasion(now_ms=clock.now_ms(), busy=busy, fix_missing=fix_missing))
        if apply:
            await sweep.carry_out(
                _Direct(store, LockFactory(disk, clock, config.session.write_lock))
            )
        return sweep.report(mode, dry_run=dry_run)


@asynccontextmanager
async def _open_store(
    path: Path, config: Config, clock: Clock, disk: Disk, writing: bool
) -> AsyncIterator[tuple[str, Store, FileSurvey, set[str]]]:
    if home := await disk.run(partial(_home_of, path, config, disk)):
        state_dir, agent_id = home
        if state_dir != config.state_dir:
            config = replace(config, state_dir=state_dir, path=state_dir / "openclaw.json")
        async with (open_files if writing else read_files)(config, clock, disk) as storage:
            store = storage.stores[agent_id]
            if writing:
                await store.flush()
            yield agent_id, store, FileSurvey.of(storage, agent_id), await _running(storage)
        return

    async def no_journal(last_patch: int) -> None:
        pass

    if writing:
        await disk.run(partial(refuse_beside_openclaw, disk, config))
    store = Store(str(path), disk, clock, no_journal, lambda keys: None)
    await disk.run(store.load)
    yield config.default_agent_id, store, FileSurvey(disk, store, config.session.main_key), set()


def _home_of(path: Path, config: Config, disk: Disk) -> tuple[Path, str] | None:
    """The state directory and the agent whose store this is, if any."""
    if disk.stamp(str(path)) is None:
        raise InvalidRequestError(f"There is no store at {path}.")
    layout, real = Layout(config.state_dir), path.resolve()
    for agent_id in disk.names(layout.agents):
        if Path(layout.store(agent_id)).resolve() == real:
            return config.state_dir, agent_id
    for spelling in (path, real):
        if spelling.match("agents/*/sessions/sessions.json"):
            return spelling.parents[3], spelling.parents[1].name
    if path.name != "sessions.json" and disk.stamp(beside := f"{path.parent}/sessions.json"):
        raise InvalidRequestError(f"The files beside {path} belong to {beside}. Name that store.")
    return None


class _Direct:
    """See `RowWriter`. Nothing else has the store, so its file is written directly."""

    def __init__(self, store: Store, locks: LockFactory) -> None:
        self._store, self._locks, self._disk = store, locks, locks.disk
        self._folder = os.path.dirname(store.path)

    async def remove(self, rows: Sequence[StoredRow], shared: Container[str]) -> Collection[str]:
        free = await self._disk.run(lambda: [row for row in rows if not self._is_locked(row)])
        await self._write([RowPatch(row.key, row.session_id or None, None) for row in free])
        gone = [row for row in free if row.key not in self._store.table.rows]
        await self._disk.run(
            partial(self._archive, [r for r in gone if r.transcript not in shared])
        )
        return {row.key for row in gone}

    async def repoint(self, repairs: Sequence[tuple[StoredRow, str]]) -> Collection[str]:
        patches = [
            RowPatch(row.key, row.session_id, {"sessionFile": f"{self._folder}/{name}"})
            for row, name in repairs
        ]
        await self._write(patches)
        return {patch.key for patch in patches}

    async def settle(self, keys: Collection[str]) -> None:
        """No session is running."""

    async def _write(self, patches: Sequence[RowPatch]) -> None:
        for patch in patches:
            self._store.apply(0, patch)  # The journal's numbers start at 1.
        await self._store.flush()

    def _is_locked(self, row: StoredRow) -> bool:
        try:
            self._locks.refuse_if_held(f"{self._folder}/{row.transcript}.lock")
        except SessionBusyError as error:
            logger.warning("Maintenance passed over %s: %s", row.key, error)
            return True
        return False

    def _archive(self, rows: Sequence[StoredRow]) -> None:
        for row in rows:
            if self._disk.stamp(path := f"{self._folder}/{row.transcript}"):
                self._disk.rename(path, archive_path(path, "deleted", self._locks.clock.now_ms()))
        if rows:
            self._disk.sync_folder(self._folder)


async def _running(storage: Storage) -> set[str]:
    at_work = {run.session_key for run in await storage.unfinished_runs()}
    return at_work | await storage.waits.sessions()


def _limits(config: Config) -> Limits:
    return Limits.of(config.session.maintenance)


def _mode(config: Config, enforce: bool) -> Mode:
    return "enforce" if enforce else config.session.maintenance.mode
