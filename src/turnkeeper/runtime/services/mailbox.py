"""The steps that wait for one session's actor. Each is a short async function.

- Steps are taken one at a time, in the order that they came.
- The actor's own task takes them, but for `take`: while the actor sleeps, a child task takes its
  step itself, which saves two task switches. The actor takes no other step until that one is over.
- Whichever task takes a step, a child's cancellation does not cut it short, an error that nobody
  foresaw crashes the actor, and a step that came meanwhile starts before the child goes on.
"""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import trio

from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.runtime.services.alarms import Alarms
from turnkeeper.tasks import Answer, Sleeper

T = TypeVar("T")

MAX_STEPS = 1000


class Mailbox:
    def __init__(self, alarms: Alarms) -> None:
        self._alarms, self._alarm_at = alarms, math.inf
        self._steps: list[tuple[Callable[[], Awaitable[Any]], Answer[Any]]] = []
        self._reader = Sleeper()
        self._closed: TurnkeeperError | None = None
        self._may_sleep_on: Callable[[float], bool]
        self._deadline = math.inf
        self._child_has_a_step = False
        self._on_rest_end: Callable[[], None] | None = None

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
        self._wake_actor()
        return answer

    def wake(self, step: Callable[[], Awaitable[Any]] = trio.lowlevel.checkpoint) -> Answer[Any]:
        """Post an urgent step, by default an empty one. A closed mailbox drops it with no error."""
        if self._closed:
            (refused := Answer[None]()).give(None)
            return refused
        return self.post(step, urgent=True)

    async def take(self, step: Callable[[], Awaitable[T]], *, shield: bool = True) -> T:
        """Return the result of a child's urgent step.

        A child needs no `shield` where only the end of the actor itself can cancel it.
        """
        if self._steps or self._child_has_a_step or not self._reader.task:
            return await self.post(step, urgent=True).wait()
        self._child_has_a_step, failure = True, None
        try:
            if shield:
                with trio.CancelScope(shield=True):
                    result = await step()
            else:
                result = await step()
        except Exception as error:
            failure = self._post_first(partial(_raise, error))
        finally:
            self._child_has_a_step = False
        if failure:
            await failure.wait()
        elif self._steps:  # One of them may be an abort.
            await self._post_first(_do_nothing).wait()
        elif not self._may_sleep_on(self._deadline) or trio.current_time() >= self._deadline:
            self._post_first(_do_nothing)
        return result

    async def wait(self, deadline: float, may_sleep_on: Callable[[float], bool]) -> bool:
        """Whether there is mail, by the deadline.

        After a step that a child has taken, `may_sleep_on(deadline)` says whether the actor still
        has nothing to do until then. If it has, it gets an empty step.
        """
        self._deadline, self._may_sleep_on = deadline, may_sleep_on
        while self._child_has_a_step or (not self._steps and trio.current_time() < deadline):
            if deadline < self._alarm_at and trio.current_time() < deadline:
                self._alarm_at = deadline
                self._alarms.set(deadline, self._ring)
            await self._reader.sleep()
        return bool(self._steps)

    def rest(self, deadline: float, on_end: Callable[[], None]) -> None:
        """Wait with no task: call `on_end` once, at the next mail or else at the deadline."""
        self._on_rest_end, self._alarm_at = on_end, deadline
        self._alarms.set(deadline, self._ring)

    @property
    def is_resting(self) -> bool:
        return self._on_rest_end is not None

    def _post_first(self, step: Callable[[], Awaitable[T]]) -> Answer[T]:
        answer = self.post(step, urgent=True)
        self._steps.insert(0, self._steps.pop())
        return answer

    def _ring(self) -> None:
        if self._alarm_at <= trio.current_time():  # Or else an earlier alarm took its place.
            self._alarm_at = math.inf
            self._wake_actor()

    def _wake_actor(self) -> None:
        if on_end := self._on_rest_end:
            self._on_rest_end = None
            on_end()
        else:
            self._reader.wake()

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


async def _do_nothing() -> None:
    return


async def _raise(error: Exception) -> NoReturn:
    raise error
