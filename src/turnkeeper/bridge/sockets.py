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

    Args:
        runtime: An open runtime, on trio, asyncio or threads.
        port: By default `gateway.port`. 0 is any free one.
        host: An address, `loopback` or `lan`. By default `gateway.bind`.

    Returns:
        A block to enter as the runtime's was, with `async with` or `with`. It gives the `Gateway`.

    Raises:
        ConfigError: The port is in use, or password mode has no password.
    """
    return Opening(server.open_embedded_gateway, runtime, port=port, host=host)
