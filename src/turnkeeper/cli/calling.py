"""Calling the gateway's methods: on a gateway if one is running, and else in this process."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from turnkeeper.cli.attaching import attach, connect_to
from turnkeeper.cli.options import Target
from turnkeeper.cli.settings import load_settings
from turnkeeper.client import Client
from turnkeeper.errors import InvalidRequestError, UnavailableError
from turnkeeper.protocol.discovery import Address, Credential

CALL_SECONDS = 30

Ask = Callable[[str, Mapping[str, object]], Awaitable[Any]]
"""Calls a method by its name."""


@asynccontextmanager
async def reach(target: Target) -> AsyncIterator[Client | None]:
    """The state directory's secret is never sent to a `--url`."""
    credential = Credential("password", target.password) if target.password else None
    credential = Credential("token", target.token) if target.token else credential
    if target.url is None:
        async with attach(load_settings(target.state_dir), credential=credential) as client:
            yield client
        return
    if credential is None:
        raise InvalidRequestError("With --url, give that gateway's --token or --password.")
    async with connect_to(Address(target.url, credential), seconds_of(target)) as client:
        yield client


@asynccontextmanager
async def reach_or_fail(target: Target) -> AsyncIterator[Client]:
    async with reach(target) as client:
        if client is None:
            raise UnavailableError(
                "No gateway is running on this state directory. Start one: turnkeeper gateway"
            )
        yield client


@asynccontextmanager
async def calling(target: Target, *, slow: bool = False) -> AsyncIterator[Ask]:
    """For several calls. A `slow` method has no deadline but the user's: the gateway bounds it."""
    seconds = seconds_of(target, math.inf if slow else CALL_SECONDS)
    async with reach(target) as client:
        if client:
            yield partial(client.request, timeout_seconds=seconds)
            return
    from turnkeeper.cli.standalone import answering

    async with answering(load_settings(target.state_dir), seconds) as answer:
        yield answer


async def call(
    target: Target, method: str, params: Mapping[str, object], *, slow: bool = False
) -> Any:
    async with calling(target, slow=slow) as ask:
        return await ask(method, params)


def seconds_of(target: Target, otherwise: float = CALL_SECONDS) -> float:
    return target.timeout_ms / 1000 if target.timeout_ms else otherwise


def given(**params: object) -> dict[str, object]:
    """Without the options that were left out."""
    return {name: value for name, value in params.items() if value is not None}
