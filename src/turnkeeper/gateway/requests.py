"""A connection's requests: admitted in the order that they came, and answered in any order."""

from functools import partial
from typing import Any

import trio

from turnkeeper import tracing
from turnkeeper.errors import InvalidRequestError
from turnkeeper.gateway.connection import Connection
from turnkeeper.methods import dispatch
from turnkeeper.methods.agent import AgentRunError
from turnkeeper.methods.call import Call
from turnkeeper.methods.hub import Hub
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import MAX_FRAME_BYTES, RequestFrame
from turnkeeper.protocol.reading import BadFrameError, failure_of, read_request

MAX_IN_FLIGHT = 2048
MAX_IN_FLIGHT_BYTES = 4 * MAX_FRAME_BYTES


class Requests:
    """Reads one connection's requests, and answers each in a task of its own."""

    def __init__(self, hub: Hub, connection: Connection, nursery: trio.Nursery) -> None:
        self._hub, self._connection, self._wire = hub, connection, connection.wire
        self._nursery = nursery
        self._count = self._bytes = 0
        self._answered: trio.Event | None = None

    async def serve(self) -> None:
        """Serve requests and events until the wire closes.

        Past the bounds, requests are left unread: refusing one would let later ones overtake.
        """
        self._hub.audience.add(self._connection)
        try:
            while (data := await self._wire.receive()) is not None:
                if line := self._wire.line:
                    await line.pace_request()
                    line.end_message()
                self._take(data)
                del data  # Or an idle connection would keep its last request in memory.
                while self._count >= MAX_IN_FLIGHT or self._bytes >= MAX_IN_FLIGHT_BYTES:
                    self._answered = trio.Event()
                    await self._answered.wait()
        finally:
            self._hub.audience.remove(self._connection)

    def _take(self, data: bytes) -> None:
        if self._wire.closed and self._connection.grant.token:
            return  # An end user's connection is closed when their token is revoked.
        try:
            request = read_request(data)
        except BadFrameError as error:
            self._wire.send(frames.refusal(error.request_id, failure_of(error)))
        else:
            if request:
                self._start(request)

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
            if self._answered is not None:
                self._answered.set()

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
