"""The gateway and its client, for any program."""

from turnkeeper import blocking, client
from turnkeeper.bridge.openers import ForAnyProgram, Opening
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.server import server
from turnkeeper.server.server import Gateway

__all__ = ["Gateway", "connect", "open_gateway"]

connect = ForAnyProgram[blocking.Client]()(client.connect)


def open_gateway(
    runtime: Runtime | blocking.Runtime, *, port: int | None = None, host: str | None = None
) -> Opening[Gateway, blocking.Gateway]:
    """Serve `runtime` to WebSocket and HTTP clients until the block ends.

    `port` and `host` default to the config's `gateway.port` and `gateway.bind`. Port 0 is any.
    """
    return Opening(server.open_gateway, runtime, port=port, host=host)
