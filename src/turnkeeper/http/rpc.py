"""`POST /rpc/<method>`: any method of the table, with its params as the body."""

from http import HTTPStatus

import trio

from turnkeeper import jsontext
from turnkeeper.access.grant import Grant
from turnkeeper.http.exchange import HttpError
from turnkeeper.http.request import HttpRequest
from turnkeeper.methods import dispatch
from turnkeeper.methods.call import Call
from turnkeeper.methods.caller import Caller
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol import frames
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.frames import MAX_BUFFERED_BYTES, Failure
from turnkeeper.protocol.reading import check_depth


async def call_method(request: HttpRequest) -> None:
    """Answer `{ok: true, payload}`. A method that subscribes goes on with its events."""
    exchange, name = request.exchange, request.name
    if name not in METHODS:
        raise HttpError(HTTPStatus.NOT_FOUND, f"unknown method: {name[:100]}")
    params = exchange.body.strip() or b"{}"
    check_depth(params)
    if METHODS[name].subscribes:
        await _subscribe(request, params)
        return
    # A webhook may not wait for its answer, so only a request that changes nothing is cancelled.
    if METHODS[name].scope == frames.READ or name == "agent.wait":
        async with exchange.while_connected():
            payload = await dispatch.invoke(request.call, name, params)
            await exchange.respond_json({"ok": True, "payload": payload})
    else:
        payload = await dispatch.invoke(request.call, name, params)
        await exchange.respond_json({"ok": True, "payload": payload})


def error_body(failure: Failure, status: int) -> tuple[bytes, str]:
    return jsontext.encode({"ok": False, "error": failure}), "application/json"


async def _subscribe(request: HttpRequest, params: bytes) -> None:
    exchange, hub = request.exchange, request.call.hub
    async with exchange.while_connected() as nursery:
        subscriber = _Subscriber(request.call.caller.grant, nursery.cancel_scope)
        hub.audience.add(subscriber)
        try:
            payload = await dispatch.invoke(Call(hub, subscriber), request.name, params)
            await exchange.start_events()
            await exchange.write(b"data: %b\n\n" % frames.response(request.name, payload))
            while True:
                await exchange.write(await subscriber.take_all())
        finally:
            hub.audience.remove(subscriber)


class _Subscriber(Caller):
    """Queues event frames as server-sent events. A client that falls too far behind is dropped."""

    def __init__(self, grant: Grant, response: trio.CancelScope) -> None:
        super().__init__(grant, (frames.SESSION_SCOPED_EVENTS, frames.TOOL_EVENTS))
        self._response = response
        self._queued = bytearray()
        self._writer = trio.lowlevel.ParkingLot()

    def deliver(self, event: Event) -> None:
        if len(self._queued) > MAX_BUFFERED_BYTES:
            self._response.cancel()
            return
        self._queued += b"data: %b\n\n" % event.frame
        self._writer.unpark()

    def disconnect(self, reason: str, *, may_return: bool) -> None:
        self._response.cancel()

    @property
    def backlog_bytes(self) -> int:
        return len(self._queued)

    async def take_all(self) -> bytes:
        while not self._queued:
            await self._writer.park()
        taken, self._queued = self._queued, bytearray()
        return bytes(taken)
