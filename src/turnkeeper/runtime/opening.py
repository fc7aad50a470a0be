"""Starting and stopping a runtime."""

import os
from collections.abc import AsyncIterator, Container, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import trio
from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.load import load_config
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.models.catalog import Catalog
from turnkeeper.models.model import Model
from turnkeeper.plugins.registry import Plugin, load_plugins
from turnkeeper.runs.usage import query_of
from turnkeeper.runtime.background.peer_events import PeerEvents
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services.events import Events
from turnkeeper.runtime.services.meter import Meter
from turnkeeper.runtime.services.outages import Outages
from turnkeeper.runtime.services.quotas import Quotas
from turnkeeper.runtime.services.shared import Instructions, Services
from turnkeeper.runtime.services.slots import Slots
from turnkeeper.runtime.services.statistics import Statistics
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.storage.given_agents import note_given_agents
from turnkeeper.storage.opening import open_storage
from turnkeeper.tasks import open_services
from turnkeeper.tools.mcp.servers import open_servers
from turnkeeper.tools.toolbox import Toolbox, Tools

DRAIN_SECONDS = 8


@asynccontextmanager
async def open_runtime(
    state_dir: str | os.PathLike[str] | None = None,
    *,
    tools: Tools = (),
    instructions: Instructions | None = None,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    models: Mapping[str, Model] | Iterable[Model] = (),
    plugins: Iterable[Plugin] = (),
    database: str | None = None,
    resume: bool | Iterable[str] = True,
    drain_seconds: float = DRAIN_SECONDS,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> AsyncIterator[Runtime]:
    """Run the sessions of a state directory, and resume whatever was left unfinished there.

    Enter it with `async with` on trio or asyncio, or with a plain `with` for handles that block.

    Args:
        state_dir: Holds the config and the sessions, and is made if need be. By default it is
            `OPENCLAW_STATE_DIR`, or else `~/.turnkeeper`.
        tools: The functions that the model may call, or a function that chooses them for each
            run's `ToolContext`.
        instructions: The system prompt, or a function that makes one from each run's
            `ToolContext`. By default it is the config's, or else the workspace's files.
        config: A mapping to lay over the directory's files, or a file to read in their place.
        models: The program's own. The first is the default, unless the config names another.
        plugins: Functions that register hooks, besides the installed ones.
        database: A PostgreSQL URL. Sessions are then kept there, and shared with other runtimes.
        resume: With `False`, no timer starts and no old run is taken up. With session keys, no
            timer starts, and only those sessions' runs are taken up.
        drain_seconds: How long the end of the block waits for accepted messages. The rest resume
            at the next start, as all do if an exception ends the block.
        clock: The source of wall time and of ids, for tests.
        disk: What does the file operations, for tests.

    Yields:
        The `Runtime`, which works until the block ends.

    Raises:
        ConfigError: A setting, a tool or a plugin is not valid.
        StorageError: Another runtime has the state directory, or the stored data cannot be read.
            Or, later, a write failed so that nothing more can be promised, which cancels the block.
    """
    settings, clock = settings_of(state_dir, config, database), clock or Clock()
    only = None if resume is True else {canonical_key(key, settings) for key in resume or ()}
    own = models if isinstance(models, Mapping) else {model.info.ref: model for model in models}
    toolbox, loaded_plugins = Toolbox(tools), load_plugins(plugins)
    toolbox.check_agents(settings.agents)
    async with (
        aclosing(Catalog(settings, own)) as catalog,
        open_storage(settings, clock, disk or Disk()) as storage,
        open_services() as probes,
        open_servers(settings) as toolbox.servers,
    ):
        if only is None:  # A one-off command may never need them.
            toolbox.servers.start()
        if settings.agents_from_code:
            await storage.disk.run(partial(note_given_agents, settings, storage.disk))
        statistics = Statistics()
        probes.start_soon(storage.usage.keep_saved)
        loaded_plugins.read_usage = lambda *asked: storage.usage.report(query_of(settings, *asked))
        await storage.links.refresh()
        services = Services(
            config=settings,
            clock=clock,
            storage=storage,
            catalog=catalog,
            plugins=loaded_plugins,
            tools=toolbox,
            instructions=instructions,
            has_code=any((toolbox.is_from_code, instructions, own, settings.agents_from_code)),
            quotas=Quotas(storage),
            slots=Slots(settings.max_concurrent),
            outages=Outages(storage, Meter(storage.usage, statistics, clock), probes),
            events=Events(storage.ownership.subscriptions),
            statistics=statistics,
            started_at=clock.now_ms(),
        )
        async with _supervising(services) as supervisor, open_services() as timers:
            await supervisor.recover(only)
            runtime = Runtime(supervisor, timers)
            if settings.storage.url:
                timers.start_soon(runtime._customers.follow_peers)
            peer_events = PeerEvents(supervisor, runtime.cron)
            timers.start_soon(peer_events.serve, partial(_wake, supervisor, only))
            if only is None:
                runtime._start_timers(timers)
            yield runtime
            if not services.stopping:
                await supervisor.drain(drain_seconds)


@asynccontextmanager
async def _supervising(services: Services) -> AsyncIterator[Supervisor]:
    supervisor = None
    try:
        async with open_services() as nursery:
            supervisor = Supervisor(services, nursery)
            try:
                yield supervisor
            finally:
                supervisor.refuse_all()
    finally:
        if supervisor:
            with trio.CancelScope(shield=True):
                await supervisor.hand_over()


def settings_of(
    state_dir: str | os.PathLike[str] | None,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None,
    database: str | None,
) -> Config:
    """The settings that these arguments of `open_runtime` come to. Raises `ConfigError`."""
    if isinstance(config, str | os.PathLike):
        config = load_config(state_dir, path=config)
    elif not isinstance(config, Config):
        config = load_config(state_dir, config)
    return replace(config, storage=replace(config.storage, url=database)) if database else config


def _wake(supervisor: Supervisor, only: Container[str] | None, key: str) -> None:
    if only is None or key in only:
        supervisor.wake(key)
