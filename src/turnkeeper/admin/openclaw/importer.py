"""Copying an OpenClaw state directory into ours. The source is only read, and may be in use."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from turnkeeper.admin import offline
from turnkeeper.admin.openclaw.copier import Copier
from turnkeeper.admin.openclaw.credentials import Credentials, find_credentials
from turnkeeper.admin.openclaw.jobs import find_jobs, import_jobs
from turnkeeper.admin.openclaw.leftovers import not_running_here
from turnkeeper.admin.openclaw.report import Imported, Progress
from turnkeeper.admin.openclaw.sessions import AgentImport
from turnkeeper.admin.openclaw.settings import adapt
from turnkeeper.admin.openclaw.source import Source
from turnkeeper.admin.row_repairs import put_row
from turnkeeper.clock import Clock
from turnkeeper.config.files import absolute_path
from turnkeeper.config.load import config_file, load_config, resolve_state_dir
from turnkeeper.config.schema import Config
from turnkeeper.config.tree import Node
from turnkeeper.config.variables import combine_environment
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError, InvalidRequestError
from turnkeeper.models.providers import key_variables
from turnkeeper.runtime.background.heartbeat import CHECKLIST
from turnkeeper.storage.backups import replace_file
from turnkeeper.storage.files.lifecycle import open_files
from turnkeeper.storage.files.state_lock import holds_sessions, refuse_openclaw_databases
from turnkeeper.storage.files.storage import FileStorage
from turnkeeper.storage.format.layout import Layout

_STEPS_AT_ONCE = 100
"""Sessions or files that are copied between two reports of progress, and chances to cancel."""


async def import_state(
    source: str | os.PathLike[str],
    state_dir: str | os.PathLike[str] | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> Imported:
    """Copy the OpenClaw state directory `source` into `state_dir`, and report on it.

    Nothing of ours is overwritten, so an import that was cut short can be run again. Raises
    `InvalidRequestError` if `source` is no such directory or overlaps `state_dir`, and
    `StateDirInUseError` if a runtime has `state_dir` open.
    """
    disk = disk or Disk()
    job = await disk.run(partial(_Import, source, state_dir, disk))
    config = await disk.run(job.bring_config)
    async with open_files(config, clock or Clock(), disk) as storage:
        for agent_id in await disk.run(job.source.agent_ids):
            await _bring_sessions(storage, job.source, agent_id, job.report, on_progress)
        found = await disk.run(partial(find_jobs, job.source, disk, job.report))
        await disk.run(partial(job.bring_workspaces, config, found.checklists))
        await import_jobs(storage, found.jobs, job.report)
    return await disk.run(partial(job.finish, config))


async def _bring_sessions(
    storage: FileStorage,
    source: Source,
    agent_id: str,
    report: Imported,
    on_progress: Callable[[Progress], None],
) -> None:
    disk, store = storage.disk, storage.stores.get(agent_id) or storage.add_store(agent_id)
    await store.flush()
    agent = await disk.run(partial(AgentImport, agent_id, store, disk, report))

    def every_step() -> Iterator[Progress]:
        # SQLite comes first: the files beside it are what OpenClaw had before it moved there.
        for path in source.databases(agent_id):
            yield from agent.from_database(path)
        for path in source.stores(agent_id):
            yield from agent.from_files(path)
        agent.finish()

    steps = every_step()
    while taken := await disk.run(lambda: list(islice(steps, _STEPS_AT_ONCE))):
        for progress in {step.what: step for step in taken}.values():
            on_progress(progress)
    while agent.rows:
        put_row(store, *agent.rows.popitem())
    await store.flush()


class _Import:
    """The parts of an import other than sessions and jobs. All of this blocks."""

    def __init__(
        self, source: str | os.PathLike[str], state_dir: str | os.PathLike[str] | None, disk: Disk
    ) -> None:
        self._disk, self._copier = disk, Copier(disk)
        self._environ = {k: v for k, v in os.environ.items() if k != "OPENCLAW_CONFIG_PATH"}
        self.source = Source(absolute_path(source, os.environ), self._environ)
        self._target = resolve_state_dir(state_dir, os.environ)
        _check_apart(self.source.path, self._target)
        refuse_openclaw_databases(disk, Layout(self._target))
        self.report = Imported(str(self.source.path), str(self._target))
        self._credentials = Credentials({}, [], [])
        if named := os.environ.get("OPENCLAW_CONFIG_PATH", "").strip():
            self.report.problems.append(
                "Unset OPENCLAW_CONFIG_PATH, or the copy is not what is read."
            )
            if not self.source.config_path.exists():
                self.source.config_path = absolute_path(named, os.environ)

    def bring_config(self) -> Config:
        """Write the config files and `.env`. Returns the settings that they give."""
        with offline.sole_use(self._disk, offline.bare_config(self._target, self._environ)):
            self._copier.file(self.source.path / ".env", self._target / ".env")
            try:
                self._write_config()
            except ConfigError as error:
                self.report.problems.append(f"The config was not copied. {error}")
        try:
            return load_config(self._target, environ=self._environ)
        except ConfigError as error:
            if not any(problem in str(error) for problem in self.report.problems):
                self.report.problems.append(str(error))
            return offline.bare_config(self._target, self._environ)

    def bring_workspaces(self, config: Config, checklists: dict[str, str]) -> None:
        """`checklists` are the agents' heartbeat checklists, which 2026.9 keeps in SQLite."""
        for agent_id, source in self.source.workspaces.items():
            agent = config.agents.get(agent_id)
            usual = "workspace" if agent_id == self.source.default_id else f"workspace-{agent_id}"
            target = agent.workspace if agent else self._target / usual
            if not target.resolve().is_relative_to(self._target.resolve()):
                self.report.notes.append(
                    f"{source} was not copied: agent {agent_id} uses {target}."
                )
                continue
            if agent_id in checklists:
                self._copier.write(target / CHECKLIST, checklists[agent_id].encode())
                self._copier.sync(target)
            if not source.is_dir():
                continue
            self._copier.prompts_and_notes(source, target)
            if source != self.source.path and source.is_relative_to(self.source.path):
                self._copier.tree(source, target)
            else:
                self.report.notes.append(f"Of {source}, only *.md and memory/*.md were copied.")

    def finish(self, config: Config) -> Imported:
        report, session = self.report, config.session
        report.not_running |= not_running_here(self.source, self._credentials)
        report.files += self._copier.count
        report.problems += [f"Not copied: {why}" for why in self._copier.skipped]
        if not any(agent.heartbeat.every for agent in config.agents.values()):
            report.notes.append("Heartbeats are off; heartbeat.every in turnkeeper.json sets them.")
        if config.storage.url:
            report.problems.append("The copy is in files. For storage.url: turnkeeper migrate --to")
        if report.cron_jobs:
            report.notes.append("Cron jobs are disabled, so that none runs in both places.")
        if not (session.reset or session.idle_minutes):
            report.notes.append(
                "Scheduled resets are off unless you write a policy. For a new session each day at "
                '4:00, as before OpenClaw 2026.9, set session.reset to {"mode": "daily"}.'
            )
        if not self.source.root.at("session", "dmScope").is_set and session.dm_scope != "main":
            report.notes.append(
                "Earlier direct messages are in the main session. From now on each sender gets a "
                'session of their own; set session.dmScope to "main" to keep them there.'
            )
        report.notes.append(
            "To run beside OpenClaw's gateway, give ours another gateway.port in turnkeeper.json."
        )
        return report

    def _write_config(self) -> None:
        source, files = self.source, dict[Path, bytes]()
        if source.config_path.exists():
            source.read_config()
        environ = combine_environment(self._environ, source.path / ".env", source.root["env"])
        credentials = find_credentials(source, self._disk, environ)
        if source.config_path.exists():
            profiles = {provider: key.profile for provider, key in credentials.keys.items()}
            databases = (path for each in source.agent_ids() for path in source.databases(each))
            uses_sqlite = any(holds_sessions(self._disk, str(path)) for path in databases)
            adapted = adapt(
                source.config_path, source.root, self._environ, profiles, uses_sqlite=uses_sqlite
            )
            # The overlay comes first: without it the other would start heartbeats.
            if adapted.overlay:
                overlay = json.dumps(adapted.overlay, indent=2) + "\n"
                files[self._target / "turnkeeper.json"] = overlay.encode()
            files[config_file(self._target)] = adapted.text.encode()
            if any(os.path.lexists(p) and p.read_bytes() != data for p, data in files.items()):
                self._keep_own_config(credentials)
                return
            self.report.notes += [f"In turnkeeper.json: {change}" for change in adapted.changes]
            self.report.problems += adapted.problems
        for path, data in files.items():
            if not path.exists():
                replace_file(self._disk, str(path), data)
        self._add_keys(credentials)

    def _keep_own_config(self, credentials: Credentials) -> None:
        """Its providers may be other servers of the same names, so no key is added for them."""
        self.report.notes.append(f"{self._target} has a config of its own, which is kept.")
        profiles = [key.profile for key in credentials.keys.values()]
        self._credentials = Credentials({}, [*profiles, *credentials.left], [])

    def _add_keys(self, credentials: Credentials) -> None:
        """Add each provider's key to our `.env`, unless that has one already."""
        path, lines = self._target / ".env", []
        defined = combine_environment({}, path, Node(None, ""))
        for provider, key in credentials.keys.items():
            if (variable := key_variables(provider)[0]) not in defined:
                lines.append(f"{variable}='{key.secret}'\n")
                self.report.notes.append(f"The API key of {key.profile} is {variable} in {path}.")
            elif defined[variable] != key.secret:
                self.report.problems.append(
                    f"The API key of {key.profile} was not copied: {path} has another {variable}."
                )
        if lines:
            earlier = path.read_bytes().rstrip(b"\r\n") + b"\n" if path.exists() else b""
            replace_file(self._disk, str(path), earlier, "".join(lines).encode())
        self.report.problems += credentials.problems
        self._credentials = credentials


def _check_apart(source: Path, target: Path) -> None:
    one, other = source.resolve(), target.resolve()
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise InvalidRequestError(
            f"Turnkeeper's state directory, {target}, overlaps {source}. "
            "Name another with --state-dir."
        )
