"""Connecting to the gateway of a state directory."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress

from turnkeeper.client import Client, NoAnswerError, connect
from turnkeeper.config.schema import Config
from turnkeeper.errors import ConfigError
from turnkeeper.protocol.discovery import Address, Credential, find_gateway

CONNECT_SECONDS = 10


def connect_to(
    address: Address, timeout_seconds: float = CONNECT_SECONDS, reconnect_seconds: float = 0
) -> AbstractAsyncContextManager[Client]:
    if (credential := address.credential) is None:
        raise ConfigError(
            f"The secret of the gateway at {address.url} is not known here. Set "
            "OPENCLAW_GATEWAY_TOKEN or OPENCLAW_GATEWAY_PASSWORD to the one that it was given."
        )
    return connect(
        address.url,
        token=credential.secret if credential.kind == "token" else None,
        password=credential.secret if credential.kind == "password" else None,
        timeout_seconds=timeout_seconds,
        reconnect_seconds=reconnect_seconds,
    )


@asynccontextmanager
async def attach(
    config: Config, reconnect_seconds: float = 0, credential: Credential | None = None
) -> AsyncIterator[Client | None]:
    """`None` if no gateway answers. One that is only stuck still holds the directory's lock."""
    async with AsyncExitStack() as stack:
        client = None
        if address := find_gateway(config):
            address = Address(address.url, credential or address.credential)
            # A killed gateway leaves its announcement, and another process may have its id by now.
            with suppress(NoAnswerError):
                connecting = connect_to(address, reconnect_seconds=reconnect_seconds)
                client = await stack.enter_async_context(connecting)
        yield client
