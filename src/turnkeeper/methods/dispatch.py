"""From a method's name and params to its answer. Every transport's requests come through here."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from turnkeeper.errors import InvalidRequestError, QuotaError, TurnkeeperError
from turnkeeper.methods.call import Call
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol.frames import ADMIN, READ, Failure
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.reading import failure_of, read_params

logger = logging.getLogger(__name__)

T = TypeVar("T")


def admit(call: Call, name: str, params: bytes | Params) -> Any:
    """Pass a request through the gate, and return its params for `run`, which must follow.

    `params` are JSON, or already typed. This does not wait, so a transport that calls it as it
    reads requests fixes their order. Raises `InvalidRequestError` or `QuotaError`.
    """
    gate, grant, method = call.hub.gate, call.caller.grant, METHODS.get(name)
    gate.check_method(grant, name, method.scope if method else ADMIN)
    if method is None:
        raise InvalidRequestError(f"unknown method: {name[:100]}")
    typed = read_params(name, params, method.decoder) if isinstance(params, bytes) else params
    typed = gate.admit(grant, name, typed)
    if method.ordered and (target := typed.target):
        call.place = call.caller.take_place(call.session(*target).key)
    call.only_reads = method.scope == READ
    if share := gate.share(grant):
        share.count_request(+1)
    return typed


async def run(call: Call, handler: Callable[[Call, Any], Awaitable[T]], params: Any) -> T:
    """Run `handler` for an admitted request, after the ordered requests that came before it."""
    share = call.hub.gate.share(call.caller.grant)
    try:
        if share and call.only_reads:
            async with share.reading():
                return await handler(call, params)
        if call.place and call.place.ahead is not None:
            await call.place.ahead.wait()
        return await handler(call, params)
    finally:
        call.leave_place()
        if share:
            share.count_request(-1)


async def answer(call: Call, name: str, params: Any) -> object:
    """Run an admitted request's own handler. Returns what the caller is shown of its answer."""
    return call.caller.grant.view.payload(await run(call, METHODS[name].handler, params))


async def invoke(call: Call, name: str, params: bytes | Params) -> object:
    """`admit` and then `answer`, for a transport with one request at a time."""
    return await answer(call, name, admit(call, name, params))


def refusal(call: Call, name: str, error: Exception) -> Failure:
    """What the caller is told of `error`. An unforeseen one is logged, and only its type told."""
    if isinstance(error, QuotaError) and (token := call.caller.grant.token):
        call.hub.gate.quotas.report(token.sender.id, error)
    if not isinstance(error, TurnkeeperError):
        logger.error("A %s request failed", name, exc_info=error)
        error = TurnkeeperError(f"The gateway failed with {type(error).__name__}; see its log.")
    return call.caller.grant.view.failure(failure_of(error))
