"""A connection's requests: admitted in the order that they came, and answered in any order."""

from functools import partial
from typing import Any

import trio
from trio_websocket import WebSocketConnection

from turnkeeper import tracing
from turnkeeper.errors import InvalidRequestError
from turnkeeper.gateway.connection import Connection
from turnkeeper.gateway.wire import Code
from turnkeeper.methods import dispatch
from turnkeeper.methods.agent import AgentRunError
from turnkeeper.methods.call import Call
from turnkeeper.methods.hub import Hub
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import MAX_FRAME_BYTES, RequestFrame
from turnkeeper.protocol.reading import BadFrameError, failure_of, read_request

MAX_IN_FLIGHT = 2048
MAX_IN_FLIGHT_BYTES = 4 * MAX_FRAME_BYTES


async def receive(socket: WebSocketConnection) -> bytes:
    """The next message, whether it was sent as text or as bytes."""
    message = await socket.get_message()
    return message.encode() if isinstance(message, str) else message


class Requests:
    """Reads one connection's requests, and answers each in a task of its own."""

    def __init__(self, hub: Hub, connection: Connection, nursery: trio.Nursery) -> None:
        self._hub, self._connection, self._wire = hub, connection, connection.wire
        self._nursery = nursery
        self._count = self._bytes = 0
        self._reader = trio.lowlevel.ParkingLot()

    async def serve(self, socket: WebSocketConnection) -> None:
        """Past the bounds, requests are left unread: refusing one would let later ones overtake."""
        while not self._wire.closed:
            while self._count >= MAX_IN_FLIGHT or self._bytes >= MAX_IN_FLIGHT_BYTES:
                await self._reader.park()
            data = await receive(socket)
            if line := self._wire.line:
                await line.pace_request()
                line.end_message()
            request = self._read(data)
            # An end user's connection is closed when their token is revoked.
            if request and not (self._wire.closed and self._connection.grant.token):
                self._start(request)
            del data, request  # Or an idle connection would keep its last request in memory.

    def _read(self, data: bytes) -> RequestFrame | None:
        if len(data) > MAX_FRAME_BYTES:  # trio-websocket counts characters.
            self._wire.close(Code.TOO_BIG, f"a frame has at most {MAX_FRAME_BYTES} bytes")
            return None
        try:
            return read_request(data)
        except BadFrameError as error:
            self._wire.send(frames.refusal(error.request_id, failure_of(error)))
            return None

    def _start(self, request: RequestFrame) -> None:
        call = Call(self._hub, self._connection, partial(self._respond, request))
        try:
            if request.method == "connect":
                raise InvalidRequestError("connect is only valid as the first request")
            params = dispatch.admit(call, request.method, bytes(request.params))
        except Exception as error:
            self._refuse(call, request, error)
        else:
            self._account(request, +1)
            self._nursery.start_soon(self._answer, call, request, params)

    async def _answer(self, call: Call, request: RequestFrame, params: Any) -> None:
        tracing.call_from(request.traceparent)
        try:
            self._respond(request, await dispatch.answer(call, request.method, params))
        except Exception as error:
            self._refuse(call, request, error)
        finally:
            call.responded()
            self._account(request, -1)
            self._reader.unpark()

    def _respond(self, request: RequestFrame, payload: object) -> None:
        frame = frames.response(request.id, payload)
        if len(frame) > MAX_FRAME_BYTES:
            raise InvalidRequestError(
                f"The answer has over {MAX_FRAME_BYTES:,} bytes. Ask for less."
            )
        self._wire.send(frame)

    def _refuse(self, call: Call, request: RequestFrame, error: Exception) -> None:
        payload = error.payload if isinstance(error, AgentRunError) else None
        failure = dispatch.refusal(call, request.method, error)
        self._wire.send(frames.refusal(request.id, failure, payload))

    def _account(self, request: RequestFrame, sign: int) -> None:
        self._count += sign
        self._bytes += sign * len(request.params)
        self._hub.requests_in_flight += sign
