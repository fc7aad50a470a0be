"""Copying an OpenClaw state directory into ours. The source is only read, and may be in use."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import msgspec

from turnkeeper.admin import offline
from turnkeeper.admin.openclaw.copier import Copier
from turnkeeper.admin.openclaw.jobs import import_jobs
from turnkeeper.admin.openclaw.leftovers import not_running_here
from turnkeeper.admin.openclaw.settings import adapt, workspaces_of
from turnkeeper.admin.row_repairs import put_row, repointed, whole_rows
from turnkeeper.clock import Clock
from turnkeeper.config.files import absolute_path, read_settings
from turnkeeper.config.load import load_config, resolve_state_dir
from turnkeeper.config.schema import Config
from turnkeeper.config.tree import Node
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError, CorruptStoreError, InvalidRequestError
from turnkeeper.sessions.keys import name_of
from turnkeeper.storage.backups import replace_file
from turnkeeper.storage.files.lifecycle import open_files
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.layout import transcript_name
from turnkeeper.storage.format.patches import read_row
from turnkeeper.storage.format.table import parse_store

_USUAL_STORE = "agents/{agentId}/sessions/sessions.json"


class Imported(msgspec.Struct, rename="camel"):
    source: str
    state_dir: str
    sessions: int = 0
    already_here: int = 0
    """Sessions that an earlier import brought. They stay as they are here."""
    files: int = 0
    cron_jobs: int = 0
    not_running: dict[str, list[str]] = {}
    notes: list[str] = []
    problems: list[str] = []
    """What the user has to see to."""


async def import_state(
    source: str | os.PathLike[str],
    state_dir: str | os.PathLike[str] | None = None,
    *,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> Imported:
    """Nothing of ours is overwritten, so an import that was cut short can be run again."""
    disk = disk or Disk()
    job = await disk.run(partial(_Import, source, state_dir, disk))
    config = await disk.run(job.bring_config)
    async with open_files(config, clock or Clock(), disk) as storage:
        for agent_id, path in (await disk.run(job.stores)).items():
            store = storage.stores.get(agent_id) or storage.add_store(agent_id)
            await store.flush()
            for key, row in (
                await disk.run(partial(job.bring_files, agent_id, path, store))
            ).items():
                put_row(store, key, row)
            await store.flush()
        await disk.run(partial(job.bring_workspaces, config))
        job.report.cron_jobs, problems = await import_jobs(storage, job.source)
    job.report.problems += problems
    return await disk.run(partial(job.finish, config))


class _Import:
    """All of this blocks."""

    def __init__(
        self, source: str | os.PathLike[str], state_dir: str | os.PathLike[str] | None, disk: Disk
    ) -> None:
        self._disk, self._copier = disk, Copier(disk)
        self._environ = {k: v for k, v in os.environ.items() if k != "OPENCLAW_CONFIG_PATH"}
        self.source = absolute_path(source, os.environ)
        self._target = resolve_state_dir(state_dir, os.environ)
        _check_apart(self.source, self._target)
        self.report = Imported(str(self.source), str(self._target))
        self._config_path = self.source / "openclaw.json"
        if named := os.environ.get("OPENCLAW_CONFIG_PATH", "").strip():
            self.report.problems.append(
                "Unset OPENCLAW_CONFIG_PATH, or the copy is not what is read."
            )
            if not self._config_path.exists():
                self._config_path = absolute_path(named, os.environ)
        self._root = Node({}, str(self._config_path))
        self._workspaces, self._default_id = {"main": self.source / "workspace"}, "main"

    def bring_config(self) -> Config:
        with offline.sole_use(self._disk, offline.bare_config(self._target, self._environ)):
            self._copier.file(self.source / ".env", self._target / ".env")
            try:
                if self._config_path.exists():
                    self._write_config()
            except ConfigError as error:
                self.report.problems.append(f"The config was not copied. {error}")
        try:
            return load_config(self._target, environ=self._environ)
        except ConfigError as error:
            if not any(problem in str(error) for problem in self.report.problems):
                self.report.problems.append(str(error))
            return offline.bare_config(self._target, self._environ)

    def stores(self) -> dict[str, Path]:
        written = self._root["session"]["store"].value
        found = {}
        for agent_id in sorted({*self._workspaces, *self._disk.names(f"{self.source}/agents")}):
            path = self.source / _USUAL_STORE.format(agentId=agent_id)
            if isinstance(written, str) and (
                "{agentId}" in written or agent_id == self._default_id
            ):
                named = written.replace("{agentId}", agent_id)
                elsewhere = self._in_source(absolute_path(named, self._environ, self.source))
                path = elsewhere if elsewhere.exists() else path
            if path.parent.is_dir():
                found[agent_id] = path
        return found

    def bring_files(self, agent_id: str, path: Path, store: Store) -> dict[str, bytes]:
        """Returns the rows to add, whose files are now here."""
        folder = Path(store.path).parent
        names = map(read_name, self._disk.names(str(folder)))
        retired = {named.transcript for named in names if named.kind in ("reset", "deleted")}
        self._copier.sessions(path.parent, folder, retired)
        theirs = self._read_store(path)
        self._copier.sessions(path.parent, folder, retired)  # What OpenClaw began meanwhile.
        ours = [read_row(data) for data in store.table.rows.values()]
        known = {
            id_ for row in ours for id_ in (row.session_id, *(row.usage_family_session_ids or ()))
        }
        rows: dict[str, bytes] = {}
        for key, data in theirs.items():
            row = read_row(data)
            is_repeat = row.session_id in known if row.session_id else key in store.table.rows
            if is_repeat or transcript_name(key, row) in retired:
                self.report.already_here += 1
            elif data.startswith(b"{"):
                rows[self._free_key(key, agent_id, store)] = repointed(data, str(folder))
                if row.session_file and Path(row.session_file).match("agents/*/sessions/*.jsonl"):
                    self._copier.file(Path(row.session_file), folder / transcript_name(key, row))
        self.report.sessions += len(rows)
        return rows

    def bring_workspaces(self, config: Config) -> None:
        for agent_id, written in self._workspaces.items():
            source, agent = self._in_source(written), config.agents.get(agent_id)
            default = "workspace" if agent_id == self._default_id else f"workspace-{agent_id}"
            target = agent.workspace if agent else self._target / default
            if not source.is_dir():
                continue
            if not target.resolve().is_relative_to(self._target.resolve()):
                self.report.notes.append(
                    f"{source} was not copied: agent {agent_id} uses {target}."
                )
                continue
            self._copier.prompts_and_notes(source, target)
            if source != self.source and source.is_relative_to(self.source):
                self._copier.tree(source, target)
            else:
                self.report.notes.append(f"Of {source}, only *.md and memory/*.md were copied.")

    def finish(self, config: Config) -> Imported:
        report = self.report
        workspaces = map(self._in_source, self._workspaces.values())
        report.not_running = not_running_here(self._root, self.source, workspaces)
        report.files = self._copier.count
        report.problems += [f"Not copied: {why}" for why in self._copier.skipped]
        if not any(agent.heartbeat.every for agent in config.agents.values()):
            report.notes.append("Heartbeats are off; heartbeat.every in turnkeeper.json sets them.")
        if config.storage.url:
            report.problems.append("The copy is in files. For storage.url: turnkeeper migrate --to")
        if report.cron_jobs:
            report.notes.append("Cron jobs are disabled, so that none runs in both places.")
        if not self._root["session"]["dmScope"].is_set and config.session.dm_scope != "main":
            report.notes.append(
                "Earlier direct messages are in the main session. From now on each sender gets a "
                'session of their own; set session.dmScope to "main" to keep them there.'
            )
        report.notes.append(
            "To run beside OpenClaw's gateway, give ours another gateway.port in turnkeeper.json."
        )
        return report

    def _write_config(self) -> None:
        root = read_settings(self._config_path)
        self._workspaces, self._default_id = workspaces_of(root, self.source, self._environ)
        adapted = adapt(self._config_path, root, self._environ)
        self._root = root
        # The overlay comes first: without it the other would start heartbeats.
        files = {"turnkeeper.json": json.dumps(adapted.overlay, indent=2) + "\n"}
        files = (files if adapted.overlay else {}) | {"openclaw.json": adapted.text}
        paths = {self._target / name: text.encode() for name, text in files.items()}
        if any(os.path.lexists(p) and p.read_bytes() != data for p, data in paths.items()):
            self.report.notes.append(f"{self._target} has a config of its own, which is kept.")
            return
        for path, data in paths.items():
            if not path.exists():
                replace_file(self._disk, str(path), data)
        self.report.notes += [f"In turnkeeper.json: {change}" for change in adapted.changes]
        self.report.problems += adapted.problems

    def _read_store(self, path: Path) -> Mapping[str, bytes]:
        found = self._disk.read(str(path), "read-link")
        try:
            return parse_store(found[0], str(path)) if found else {}
        except CorruptStoreError as error:
            self.report.problems.append(f"{error} Only its whole rows were taken.")
            return whole_rows(found[0] if found else b"")

    def _free_key(self, key: str, agent_id: str, store: Store) -> str:
        free = key
        while free in store.table.rows:
            free = f"agent:{agent_id}:imported:{name_of(free)}"
        if free != key:
            self.report.notes.append(f"{key} is another conversation here, so it came as {free}.")
        return free

    def _in_source(self, path: Path) -> Path:
        """A state directory that was copied or moved still names its old place."""
        if ".openclaw" in path.parts and not path.is_relative_to(self.source):
            inside = self.source.joinpath(*path.parts[path.parts.index(".openclaw") + 1 :])
            return inside if inside.exists() else path
        return path


def _check_apart(source: Path, target: Path) -> None:
    if not any((source / name).exists() for name in ("agents", "openclaw.json")):
        raise InvalidRequestError(f"{source} has no agents folder and no openclaw.json.")
    one, other = source.resolve(), target.resolve()
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise InvalidRequestError(
            f"Turnkeeper's state directory, {target}, overlaps {source}. "
            "Name another with --state-dir."
        )
