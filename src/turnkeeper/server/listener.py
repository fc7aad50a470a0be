"""The gateway's socket. It is opened before the runtime, so that a busy port fails at once."""

import errno
import socket

from turnkeeper.config.schema import GatewayConfig
from turnkeeper.errors import ConfigError

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"

_BACKLOG = 4096
_UNACKNOWLEDGED_MS = 60_000
"""A client that vanished keeps its deliveries from other nodes. TCP alone would wait 15 minutes."""


def listen(
    config: GatewayConfig, port: int | None = None, host: str | None = None
) -> socket.socket:
    """`host` is an address or a name, or `loopback` or `lan` as in `gateway.bind`."""
    port = config.port if port is None else port
    named = {"loopback": LOOPBACK, "lan": EVERY_INTERFACE, "custom": config.custom_bind_host}
    if not (host := named.get(host or config.bind, host)):
        raise ConfigError('To bind to "custom", set gateway.customBindHost.')
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is already in use. Stop what is listening there, "
                "or choose another port."
            ) from None
        raise ConfigError(f"Cannot listen on port {port} of {host}: {error}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux. Accepted sockets inherit it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
    return listener


def url_of(listener: socket.socket) -> str:
    """The URL at which a program on this machine reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = {EVERY_INTERFACE: LOOPBACK, "::": "::1"}.get(host, host)
    return f"ws://[{host}]:{port}" if ":" in host else f"ws://{host}:{port}"
