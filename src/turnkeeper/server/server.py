"""Serving a runtime on a port."""

import logging
import os
import resource
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio

from turnkeeper import __version__, jsontext
from turnkeeper.access.auth import Authenticator
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk, kept_from_children
from turnkeeper.errors import ConfigError, TurnkeeperError
from turnkeeper.gateway.wire import GOODBYE_SECONDS
from turnkeeper.http.app import open_app
from turnkeeper.methods.hub import Hub, open_hub
from turnkeeper.protocol import discovery
from turnkeeper.protocol.discovery import Credential
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.server.connections import MAX_CONNECTIONS, Connections
from turnkeeper.server.listener import listen, url_of
from turnkeeper.server.logs import open_embedded_log
from turnkeeper.storage.backups import replace_file
from turnkeeper.tasks import open_services, while_loop_is_busy

logger = logging.getLogger(__name__)

_LAST_ANSWERS_SECONDS = 0.25
_ACCEPT_PAUSE_SECONDS = 0.1
_HANDSHAKE_SECONDS = 0.002
_TURNS_DESCRIPTORS = 8192


class Gateway:
    """A runtime that is being served, at `url` and on `port`. Made by `open_gateway`."""

    def __init__(self, hub: Hub, listener: socket.socket) -> None:
        self._hub = hub
        self.port: int = listener.getsockname()[1]
        self.url = url_of(listener)

    async def drain(self, seconds: float) -> None:
        """Refuse new messages, and wait at most `seconds` for the accepted ones to end.

        Clients are told of the shutdown, and are still served meanwhile.
        """
        self._hub.announce_shutdown()
        await self._hub.runtime.drain(seconds)


@asynccontextmanager
async def open_gateway(
    runtime: Runtime,
    *,
    port: int | None = None,
    host: str | None = None,
    listener: socket.socket | None = None,
) -> AsyncIterator[Gateway]:
    """Serve `runtime` until the block ends. Port 0 is any free one.

    A `listener` is used in place of `port` and `host`, and is closed at the end.
    """
    config, disk = runtime.config, runtime.storage.disk
    with listener or listen(config.gateway, port, host) as listener:
        credential = await disk.run(partial(_credential, disk, config))
        authenticator = Authenticator(runtime, credential)
        async with (
            open_hub(runtime) as hub,
            open_app(hub, authenticator) as app,
            open_services() as nursery,
        ):
            gateway = Gateway(hub, listener)
            connections = Connections(hub, authenticator, app, nursery, _connection_limit())
            nursery.start_soon(runtime.statistics.watch_loop)
            nursery.start_soon(_accept, listener, connections, nursery)
            async with _announcing(disk, config, gateway.url):
                yield gateway
            hub.announce_shutdown()
            await _until(lambda: not hub.requests_in_flight, _LAST_ANSWERS_SECONDS)
            hub.disconnect_all()
            await _until(lambda: not connections.has_websockets, GOODBYE_SECONDS)


@asynccontextmanager
async def open_embedded_gateway(
    runtime: Runtime, *, port: int | None = None, host: str | None = None
) -> AsyncIterator[Gateway]:
    """`open_gateway`, with the log file that `turnkeeper logs` and the console read."""
    config, disk = runtime.config, runtime.storage.disk
    path = discovery.log_path(config)
    await disk.run(partial(disk.make_folder, str(path.parent)))
    with open_embedded_log(config.state_dir, path):
        async with open_gateway(runtime, port=port, host=host) as gateway:
            logger.info("Turnkeeper %s is serving %s", __version__, gateway.url)
            yield gateway


async def _accept(listener: socket.socket, connections: Connections, nursery: trio.Nursery) -> None:
    with (
        trio.socket.from_stdlib_socket(listener) as accepting,
        kept_from_children(listener.fileno()),
    ):
        failing = False
        while True:
            try:
                accepted, address = await accepting.accept()
            except OSError as error:  # Usually no descriptor is free for now.
                if not failing:
                    logger.warning("Cannot accept connections for now: %s", error)
                failing = True
                await trio.sleep(_ACCEPT_PAUSE_SECONDS)
            else:
                failing = False
                nursery.start_soon(connections.serve, trio.SocketStream(accepted), address[0])
                # Handshakes then take turns, and a burst of them holds up nobody's reply.
                await while_loop_is_busy(_HANDSHAKE_SECONDS)


def _connection_limit() -> int:
    """What the limit on descriptors leaves, after turns have kept half or all that they need."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = descriptors == resource.RLIM_INFINITY
    spare = descriptors - min(descriptors // 2, _TURNS_DESCRIPTORS)
    return MAX_CONNECTIONS if unlimited else min(spare, MAX_CONNECTIONS)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with trio.move_on_after(seconds):
        while not condition():  # noqa: ASYNC110 (An event would cost every request, for one stop.)
            await trio.sleep(0.005)


def _credential(disk: Disk, config: Config) -> Credential:
    if credential := discovery.find_credential(config):
        return credential
    if config.gateway.auth.mode == "password":
        raise ConfigError(
            'gateway.auth.mode is "password", and there is none. '
            "Set gateway.auth.password or OPENCLAW_GATEWAY_PASSWORD."
        )
    token, path = secrets.token_urlsafe(32), discovery.token_path(config)
    _write(disk, path, f"{token}\n".encode())
    logger.info("Generated the gateway's token in %s", path)
    return Credential("token", token)


@asynccontextmanager
async def _announcing(disk: Disk, config: Config, url: str) -> AsyncIterator[None]:
    path = discovery.announcement_path(config)
    content = jsontext.encode(discovery.Announcement(os.getpid(), url))
    await disk.run(partial(_write, disk, path, content))
    try:
        yield
    finally:
        with suppress(TurnkeeperError):  # Readers ignore a file whose process has ended.
            await disk.run(partial(disk.remove, str(path)))


def _write(disk: Disk, path: Path, content: bytes) -> None:
    """Write a private file, so that a reader sees all of it or none."""
    disk.make_folder(str(path.parent))
    replace_file(disk, str(path), content)
