"""Starting and stopping a runtime."""

import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import trio
from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.load import load_config
from turnkeeper.config.schema import Config, StorageConfig
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError
from turnkeeper.models.catalog import Catalog
from turnkeeper.models.model import Model
from turnkeeper.plugins.registry import Plugin, load_plugins
from turnkeeper.runtime.background.peer_events import PeerEvents
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services.outages import Outages
from turnkeeper.runtime.services.shared import Instructions, Services
from turnkeeper.runtime.services.slots import Slots
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.storage.opening import open_storage
from turnkeeper.tasks import open_services
from turnkeeper.tools.function import AnyTool, Tool

DRAIN_SECONDS = 8


@asynccontextmanager
async def open_runtime(
    state_dir: str | os.PathLike[str] | None = None,
    *,
    tools: Iterable[Callable[..., Any]] = (),
    instructions: Instructions | None = None,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    models: Mapping[str, Model] | Iterable[Model] = (),
    plugins: Iterable[Plugin] = (),
    database: str | None = None,
    resume: bool = True,
    drain_seconds: float = DRAIN_SECONDS,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> AsyncIterator[Runtime]:
    """Run the sessions of a state directory, and resume whatever was left unfinished there.

    `config` is laid over the directory's files, or is the path of a file to read in their place.
    `models` are the program's own; the first is the default unless the config names another.
    With a `database` URL, sessions are kept in PostgreSQL and shared with other runtimes.
    Leaving the block waits `drain_seconds` for accepted messages; the rest resume next time.
    With `resume=False`, as for a one-off command, no timer starts and no old run is taken up.
    """
    settings, clock = _settings(state_dir, config), clock or Clock()
    if database:
        settings = replace(settings, storage=StorageConfig(database))
    own = models if isinstance(models, Mapping) else {model.info.ref: model for model in models}
    checked_tools, loaded_plugins = _as_tools(tools), load_plugins(plugins)
    async with (
        aclosing(Catalog(settings, own)) as catalog,
        open_storage(settings, clock, disk or Disk()) as storage,
        open_services() as probes,
    ):
        services = Services(
            config=settings,
            clock=clock,
            storage=storage,
            catalog=catalog,
            plugins=loaded_plugins,
            tools=checked_tools,
            instructions=instructions,
            slots=Slots(settings.max_concurrent),
            outages=Outages(storage, probes),
            started_at=clock.now_ms(),
        )
        async with _supervising(services) as supervisor, open_services() as timers:
            await supervisor.recover(resume=resume)
            runtime = Runtime(supervisor, timers)
            peer_events = PeerEvents(supervisor, runtime.cron)
            timers.start_soon(peer_events.serve, supervisor.wake if resume else lambda key: None)
            if resume:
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


def _settings(
    state_dir: str | os.PathLike[str] | None,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None,
) -> Config:
    if isinstance(config, Config):
        return config
    if isinstance(config, str | os.PathLike):
        return load_config(state_dir, path=config)
    return load_config(state_dir, config)


def _as_tools(functions: Iterable[Callable[..., Any]]) -> list[AnyTool]:
    tools = [function if isinstance(function, Tool) else Tool(function) for function in functions]
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ConfigError(f"{count} tools are named {name!r}.")
    return tools
