"""`turnkeeper gateway`: serve a state directory until a signal says to stop."""

import fcntl
import gc
import logging
import os
import resource
import signal
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from turnkeeper import __version__
from turnkeeper.cli.apps import Program, app_option, open_program
from turnkeeper.cli.options import state_dir_option
from turnkeeper.cli.terminal import plain, remark
from turnkeeper.errors import TurnkeeperError

if TYPE_CHECKING:
    from turnkeeper.runtime.runtime import Runtime
    from turnkeeper.server.logs import Log

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 8
_WANTED_DESCRIPTORS = (65_536, 10_240)  # macOS may refuse more than the second.

# A turn's objects die by reference count, if they are given the time. The middle generation is
# kept small, because everyone waits while it is collected.
_GC_THRESHOLDS = (20_000, 0, 50)


@click.group("gateway", invoke_without_command=True)
@click.option("--port", type=click.IntRange(0, 65_535), help="Default: gateway.port, else 18789.")
@click.option("--bind", metavar="WHERE", help="loopback (the default), lan, or an address.")
@click.option(
    "--database", metavar="URL", help="Keep sessions in PostgreSQL. Default: storage.url."
)
@app_option
@state_dir_option
@click.pass_context
def command(
    ctx: click.Context,
    port: int | None,
    bind: str | None,
    database: str | None,
    app: str | None,
    state_dir: str | None,
) -> None:
    """Serve the runtime to WebSocket and HTTP clients."""
    if ctx.invoked_subcommand:
        return
    if database is not None and not database.strip():  # As an unset shell variable is.
        raise click.BadParameter("it is empty.", param_hint="--database")
    gc.disable()  # Start-up makes no garbage worth looking for.
    from turnkeeper.cli.heap import share_one_heap
    from turnkeeper.server.listener import listen
    from turnkeeper.server.logs import open_log

    _raise_descriptor_limit()
    _grow_descriptor_table()
    share_one_heap()
    with (
        open_log(plain) as log,
        open_program(app, state_dir, database) as program,
        listen(program.config.gateway, port, bind) as listener,
    ):
        import trio

        trio.run(_serve, program, listener, log)


async def _serve(program: Program, listener: socket.socket, log: "Log") -> None:
    import trio

    from turnkeeper.cli.heap import return_free_pages
    from turnkeeper.protocol.discovery import log_path
    from turnkeeper.runtime.opening import open_runtime
    from turnkeeper.server.server import open_gateway
    from turnkeeper.tasks import open_services

    config, drain_seconds = program.config, program.options.get("drain_seconds", DRAIN_SECONDS)
    stop, everything = trio.Event(), trio.CancelScope()

    async def heed_signals(task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(*_stop_signals()) as signals:
            task_status.started()
            async for number in signals:
                if stop.is_set() and number == signal.SIGHUP:  # A closed terminal sends two.
                    continue
                if stop.is_set():
                    everything.cancel()
                how = "at once" if stop.is_set() else f"within {drain_seconds:g} s"
                logger.info("Got %s; stopping %s.", signal.Signals(number).name, how)
                # With 10,000 connections, collecting garbage is most of the time to stop.
                gc.disable()
                stop.set()

    async with open_services() as services:
        await services.start(heed_signals)
        with everything:
            async with (
                open_runtime(config=config, **program.options) as runtime,
                open_gateway(runtime, listener=listener) as gateway,
                open_services() as background,
            ):
                gc.freeze()
                gc.set_threshold(*_GC_THRESHOLDS)
                gc.enable()
                log.start(log_path(config))
                logger.info("Turnkeeper %s is serving %s", __version__, config.state_dir)
                remark(f"Listening on {gateway.url}")
                background.start_soon(_prepare_model, runtime)
                background.start_soon(return_free_pages)
                await stop.wait()
                await gateway.drain(drain_seconds)


def _stop_signals() -> list[int]:
    """A gateway that was started under `nohup` goes on ignoring SIGHUP."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([signal.SIGHUP] if hangs_up else [])]


async def _prepare_model(runtime: "Runtime") -> None:
    """Sessions can be listed and read with no model, so lacking one does not stop the gateway."""
    agent = runtime.config.agents[runtime.config.default_agent_id]
    if notice := runtime.models.default_notice(agent):
        remark(notice)
    try:
        await runtime.models.prepare(agent)
    except TurnkeeperError as error:
        logger.warning("%s", error)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_DESCRIPTORS:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def _grow_descriptor_table() -> None:
    """Linux doubles the table on demand, and once there are threads that stalls us for 20 ms."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError), open(os.devnull, "rb") as null:
        os.close(fcntl.fcntl(null, fcntl.F_DUPFD, min(limit, _WANTED_DESCRIPTORS[0]) - 1))
