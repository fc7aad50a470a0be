"""The steps that wait for one session's actor. Each is a short async function."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.runtime.services.alarms import Alarms
from turnkeeper.tasks import Answer

T = TypeVar("T")

MAX_STEPS = 1000


class Mailbox:
    def __init__(self, alarms: Alarms) -> None:
        self._alarms, self._alarm_at = alarms, math.inf
        self._steps: list[tuple[Callable[[], Awaitable[Any]], Answer[Any]]] = []
        self._reader = trio.lowlevel.ParkingLot()
        self._closed: TurnkeeperError | None = None

    def __len__(self) -> int:
        return len(self._steps)

    def post(self, step: Callable[[], Awaitable[T]], *, urgent: bool = False) -> Answer[T]:
        """An `urgent` step, such as an abort or the end of a turn, is never refused for room."""
        if self._closed:
            raise self._closed
        if len(self._steps) >= MAX_STEPS and not urgent:
            raise UnavailableError(f"The session has {MAX_STEPS} requests waiting. Try again.")
        answer: Answer[T] = Answer()
        self._steps.append((step, answer))
        self._reader.unpark()
        return answer

    def wake(self, step: Callable[[], Awaitable[Any]] = trio.lowlevel.checkpoint) -> Answer[Any]:
        """Post an urgent step, by default an empty one. A closed mailbox drops it with no error."""
        if self._closed:
            (refused := Answer[None]()).give(None)
            return refused
        return self.post(step, urgent=True)

    async def wait(self, deadline: float) -> bool:
        """Whether there is mail, by the deadline."""
        while not self._steps and trio.current_time() < deadline:
            if deadline < self._alarm_at:
                self._alarm_at = deadline
                self._alarms.set(deadline, self._ring)
            await self._reader.park()
        return bool(self._steps)

    def _ring(self) -> None:
        if self._alarm_at <= trio.current_time():  # Or else an earlier alarm took its place.
            self._alarm_at = math.inf
            self._reader.unpark()

    async def deliver(self) -> None:
        """Take the next step. An error that nobody foresaw is raised here too: it is a crash."""
        step, answer = self._steps.pop(0)
        try:
            answer.give(await step())
        except TurnkeeperError as error:
            answer.fail(error)
        except Exception as error:
            answer.fail(UnavailableError(f"The session's actor crashed and restarts: {error!r}"))
            raise
        finally:
            if not answer.given:
                answer.fail(UnavailableError("The runtime stopped."))

    def close(self, error: TurnkeeperError) -> None:
        self._closed = error
        while self._steps:
            self._steps.pop(0)[1].fail(error)
