"""The requests that wait for an answer, and what becomes of them when the connection is lost."""

from collections import deque
from collections.abc import Callable
from itertools import count

import trio

from turnkeeper import tracing
from turnkeeper.client.errors import NoAnswerError, error_of
from turnkeeper.errors import InvalidRequestError, TurnkeeperError, UnavailableError
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import ResponseFrame

MAX_WAITING = 16_384


class Pending:
    """One request. `tell` is called with each response or failure until it is withdrawn."""

    def __init__(
        self, request_id: str, frame: bytes, tell: "Callable[[Told], None]", repeatable: bool
    ) -> None:
        self.id, self.frame, self.tell, self.repeatable = request_id, frame, tell, repeatable
        self.times_sent = 0


Told = ResponseFrame | TurnkeeperError


class Exchange:
    """Requests go out in the order that they were posted, on this connection and the next."""

    def __init__(self) -> None:
        self.max_frame_bytes = frames.MAX_FRAME_BYTES
        self._ids = count(1)
        self._pending: dict[str, Pending] = {}
        self._unsent: deque[Pending] = deque()
        self._writer = trio.lowlevel.ParkingLot()
        self._closed: TurnkeeperError | None = None

    def post(
        self, method: str, params: object, tell: Callable[[Told], None], *, repeatable: bool
    ) -> Pending:
        """A `repeatable` request is sent again on each new connection, answered or not."""
        self.check_open()
        if len(self._pending) >= MAX_WAITING:
            raise UnavailableError(f"{MAX_WAITING:,} requests are waiting for the gateway already.")
        request_id = str(next(self._ids))
        try:
            frame = frames.request(request_id, method, params, tracing.traceparent())
        except (TypeError, RecursionError) as error:
            raise InvalidRequestError(f"The params of {method} are not JSON: {error}") from None
        if len(frame) > self.max_frame_bytes:
            raise InvalidRequestError(f"A request has at most {self.max_frame_bytes:,} bytes.")
        pending = self._pending[request_id] = Pending(request_id, frame, tell, repeatable)
        self.send(pending)
        return pending

    def send(self, pending: Pending) -> None:
        self._unsent.append(pending)
        self._writer.unpark()

    def withdraw(self, pending: Pending) -> None:
        if self._pending.pop(pending.id, None) and not pending.times_sent:
            self._unsent.remove(pending)

    async def next_frame(self) -> bytes:
        while True:
            while not self._unsent:
                await self._writer.park()
            if (pending := self._unsent.popleft()).id in self._pending:
                pending.times_sent += 1
                return pending.frame

    def answered(self, response: ResponseFrame) -> None:
        if pending := self._pending.get(response.id):
            pending.tell(response if response.ok else error_of(response.error))

    def lost(self, error: UnavailableError) -> None:
        """Fail the sent requests that cannot be repeated, and queue the others to go again."""
        for pending in list(self._pending.values()):
            if pending.times_sent and not pending.repeatable:
                self.withdraw(pending)
                pending.tell(NoAnswerError(f"{error} The request may have taken effect."))
        self._unsent = deque(self._pending.values())

    def close(self, error: TurnkeeperError) -> None:
        self._closed = error
        waiting, self._pending = self._pending, {}
        for pending in waiting.values():
            pending.tell(error)

    @property
    def closed(self) -> bool:
        return self._closed is not None

    def check_open(self) -> None:
        if self._closed:
            raise self._closed
