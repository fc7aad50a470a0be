"""An admitted client's requests: started in the order that they came, and answered in any."""

import logging

import trio
from trio_websocket import WebSocketConnection

from turnkeeper.access import token_policy
from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.gateway.hub import Hub
from turnkeeper.gateway.subscriptions import Client
from turnkeeper.gateway.wire import Code
from turnkeeper.methods.agent import AgentRunError
from turnkeeper.methods.call import Call
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import ADMIN, MAX_FRAME_BYTES, RequestFrame
from turnkeeper.protocol.reading import BadFrameError, failure_of, read_params, read_request

logger = logging.getLogger(__name__)

MAX_IN_FLIGHT = 2048
MAX_IN_FLIGHT_BYTES = 4 * MAX_FRAME_BYTES


async def receive(socket: WebSocketConnection) -> bytes:
    message = await socket.get_message()
    return message.encode() if isinstance(message, str) else message


class Dispatcher:
    def __init__(self, hub: Hub, client: Client) -> None:
        self._hub, self._client = hub, client
        self._count = self._bytes = 0
        self._reader = trio.lowlevel.ParkingLot()

    async def serve(self, socket: WebSocketConnection, nursery: trio.Nursery) -> None:
        """Past the bounds, requests are left unread: refusing one would let later ones overtake.

        trio shuffles the tasks of one batch, but `receive` always yields, so each request gets a
        batch of its own for its first step. In that step its handler posts to the session.
        """
        while not self._client.wire.closed:
            while self._count >= MAX_IN_FLIGHT or self._bytes >= MAX_IN_FLIGHT_BYTES:
                await self._reader.park()
            request = self._read(await receive(socket))
            if request and not (self._client.wire.closed and self._client.grant.token):
                self._account(request, +1)
                nursery.start_soon(self._answer, request)
            del request  # Or an idle connection would hold its last one.

    def _read(self, data: bytes) -> RequestFrame | None:
        wire = self._client.wire
        if len(data) > MAX_FRAME_BYTES:  # trio-websocket counts characters.
            wire.close(Code.TOO_BIG, f"a frame has at most {MAX_FRAME_BYTES} bytes")
            return None
        try:
            return read_request(data)
        except BadFrameError as error:
            wire.send(frames.refusal(error.request_id, failure_of(error)))
            return None

    async def _answer(self, request: RequestFrame) -> None:
        call = Call(self._hub, self._client, request.id)
        try:
            call.respond(await self._handle(call, request))
        except TurnkeeperError as error:
            payload = error.payload if isinstance(error, AgentRunError) else None
            call.refuse(failure_of(error), payload)
        except Exception as error:
            logger.exception("A %s request failed", request.method)
            why = f"The gateway failed with {type(error).__name__}; see its log."
            call.refuse(failure_of(TurnkeeperError(why)))
        finally:
            self._account(request, -1)
            self._reader.unpark()

    async def _handle(self, call: Call, request: RequestFrame) -> object:
        if request.method == "connect":
            raise InvalidRequestError("connect is only valid as the first request")
        method, token = METHODS.get(request.method), self._client.grant.token
        if token:
            token_policy.check_method(token, request.method, call.now_ms())
        self._client.grant.require(method.scope if method else ADMIN)
        if method is None:
            raise InvalidRequestError(f"unknown method: {request.method[:100]}")
        params = read_params(request, method.decoder)
        if token:
            params = token_policy.restricted(token, request.method, params)
        return await method.handler(call, params)

    def _account(self, request: RequestFrame, sign: int) -> None:
        self._count += sign
        self._bytes += sign * len(request.params)
        self._hub.requests_in_flight += sign
