"""Whether one model can be asked now. Every session's calls to that model pass through here.

A model is in one of these conditions:

- *Up.* Calls go through, as fast as the `Ramp` allows.
- *Paused.* The model has answered 429 or "overloaded". Nothing is sent for as long as it asked.
  A caller waits out a short pause, and is refused during a long one so that it can fall back.
- *Suspected.* Calls have failed in a way that an outage would explain. Callers wait for a probe: a
  tiny, neutral request that no session's text can spoil.
- *Out.* The probe failed too. Callers are refused with no request, until a later probe passes.

At most one probe is in flight, however many sessions wait. Probes are sent only while someone wants
the model: at most once a second, and ever more rarely, down to once in twenty seconds, for runs
that are parked.
"""

import logging
import math
import random
from collections.abc import Awaitable, Callable

import msgspec
import trio

from turnkeeper.errors import ModelError
from turnkeeper.models.fallback import PATIENCE_SECONDS, NotAskedError
from turnkeeper.models.model import Completion, Model, ModelRequest
from turnkeeper.models.ramp import Ramp
from turnkeeper.models.wrapper import ModelWrapper
from turnkeeper.transcript.messages import UserMessage

logger = logging.getLogger(__name__)

PROBE_TEXT = "Say OK."
PROBE_SECONDS = 30
SUSPECT_AFTER_FAILURES = 8
"""In a row, and of any sessions. It is more than the attempts of two messages."""
DEFAULT_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 300.0
"""A provider may ask for hours. Asking again now and then notices a limit that was raised."""

_SHORTEST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 1, 20
_VERDICT_SECONDS = 2
"""How long a caller waits to hear whether a model that was out is back."""
_SPREAD_SECONDS = 0.25
_OF_ONE_REQUEST = ("bad_request", "overflow", "empty_reply", "rate_limit")


def asks_for_quiet(error: ModelError) -> bool:
    """Whether the model itself says that it is out.

    A request that is too large for any minute's allowance is that session's own trouble.
    """
    return error.kind in ("rate_limit", "overloaded") and error.waiting_helps


def may_be_outage(error: ModelError) -> bool:
    """Whether an outage would explain the error. A wrong key or an empty account is no outage."""
    return asks_for_quiet(error) or error.kind in ("server_error", "timeout", "unreachable")


class ModelStatus(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """How a model was last seen. A model is probed only while some run wants it."""

    model: str
    """Its `provider/model`."""
    is_out: bool
    parked_runs: int
    """How many runs wait for it to come back."""
    kind: str | None = None
    """While it is out, that of its latest error, such as `overloaded` or `unreachable`."""
    reason: str | None = None
    """That error's message."""
    out_for_ms: int | None = None
    last_error: str | None = None
    """Why its last call failed, if that was a mistake in the set-up, such as a wrong key."""


class _Pause(msgspec.Struct, frozen=True):
    cause: ModelError
    until: float


class _Trouble(msgspec.Struct, frozen=True):
    """A model that is suspected, or out."""

    cause: ModelError
    since: float
    confirmed_at: float | None = None
    """When the latest probe failed; `None` while the model is only suspected."""


class _Probe(msgspec.Struct, frozen=True):
    started_at: float
    done: trio.Event


class ModelHealth:
    """`start_task` runs a probe in a task of its own, so that no caller's abort cancels it."""

    def __init__(
        self, model: Model, start_task: Callable[[Callable[[], Awaitable[None]]], None]
    ) -> None:
        self._model, self._start_task = model, start_task
        self._failures = 0
        self._last_error: str | None = None
        self._pause: _Pause | None = None
        self._trouble: _Trouble | None = None
        self._probe: _Probe | None = None
        self._ramp, self._line = Ramp(), trio.Lock()
        self._parked_runs = 0
        self._back = trio.lowlevel.ParkingLot()
        self.came_back_at = -math.inf
        """When the latest outage ended, by trio's clock."""

    @property
    def cause(self) -> ModelError | None:
        """Why the model is out, if it is."""
        trouble = self._trouble
        return trouble.cause if trouble and trouble.confirmed_at is not None else None

    def status(self) -> ModelStatus:
        """A model that has asked for a pause is out too, though no probe has been sent."""
        ref, trouble, now = self._model.info.ref, self._trouble, trio.current_time()
        if not (trouble and (self.cause or (self._pause and self._pause.until > now))):
            return ModelStatus(ref, False, self._parked_runs, last_error=self._last_error)
        cause, out_for_ms = trouble.cause, round((now - trouble.since) * 1000)
        return ModelStatus(ref, True, self._parked_runs, cause.kind, str(cause), out_for_ms)

    async def call(
        self, model: Model, request: ModelRequest, on_text: Callable[[str], None]
    ) -> Completion:
        """`model.complete`, or `NotAskedError` while the model is out or paused for long."""
        if self._pause or self._trouble or self._line.locked() or not self._ramp.has_room:
            await self._wait_in_line()
        self._ramp.start_call()
        completion = None
        try:
            # An abort can pass unnoticed during a write, and a model may send before it waits.
            await trio.lowlevel.checkpoint_if_cancelled()
            completion = await model.complete(request, on_text)
        except ModelError as error:
            if not (may_be_outage(error) or error.kind in _OF_ONE_REQUEST):
                self._last_error = str(error)
            self._count_failure(error)
            raise
        finally:
            self._ramp.end_call(answered=completion is not None)
            if self._failures and self._ramp.is_careful:
                self._ramp.slow_down()
        self._failures, self._last_error = 0, None
        return completion

    def suspect(self, cause: ModelError) -> None:
        """Send no more calls until a probe has passed."""
        if self._trouble is None:
            self._trouble = _Trouble(cause, trio.current_time())

    async def is_out(self) -> bool:
        """Whether the model is out. Waits for a probe, unless there is a recent verdict."""
        if probe := self._probe_if_due(self._gap_seconds()):
            await probe.done.wait()
        return self._trouble is not None

    async def wait_until_back(self, deadline: float) -> bool:
        """Return `True` once the model answers, or `False` if it still does not at the deadline."""
        self._parked_runs += 1
        try:
            while await self.is_out() and trio.current_time() < deadline:
                with trio.move_on_at(min(self._next_probe_at(self._gap_seconds()), deadline)):
                    await self._back.park()
            if probe := self._probe_if_due(_SHORTEST_GAP_SECONDS):  # A last look.
                await probe.done.wait()
            return self._trouble is None
        finally:
            self._parked_runs -= 1

    async def has_just_come_back(self) -> bool:
        """Whether a model that was out passes its next probe, if that is due within a second."""
        due = self._next_probe_at(_SHORTEST_GAP_SECONDS)
        if self.cause and due <= trio.current_time() + _SHORTEST_GAP_SECONDS:
            await trio.sleep_until(due)
            await self._await_probe(_SHORTEST_GAP_SECONDS)
        return self._trouble is None

    async def _wait_in_line(self) -> None:
        """Callers go in order of arrival, and the first of them waits for all."""
        patience_ends = trio.current_time() + PATIENCE_SECONDS
        async with self._line:
            while True:
                now, pause = trio.current_time(), self._pause
                if pause and now >= pause.until:
                    self._pause = None
                elif pause and pause.until > patience_ends:
                    raise NotAskedError(pause.cause)
                elif pause and not self.cause:
                    await trio.sleep_until(pause.until + random.uniform(0, _SPREAD_SECONDS))
                elif self._trouble:
                    await self._await_probe(self._gap_seconds())
                    if cause := self.cause:
                        raise NotAskedError(cause)
                elif not self._ramp.has_room:
                    await self._ramp.wait_for_room()
                else:
                    return

    async def _await_probe(self, gap_seconds: float) -> None:
        if probe := self._probe_if_due(gap_seconds):
            with trio.move_on_at(probe.started_at + _VERDICT_SECONDS if self.cause else math.inf):
                await probe.done.wait()

    def _count_failure(self, error: ModelError) -> None:
        if not may_be_outage(error):
            self._failures = 0
            return
        self._failures += 1
        self._pause_if_asked(error)
        # A time-out has taken minutes, and so would each further attempt. A probe is far cheaper.
        if error.kind == "timeout" or self._failures >= SUSPECT_AFTER_FAILURES:
            self.suspect(error)

    def _pause_if_asked(self, error: ModelError) -> None:
        if asks_for_quiet(error):
            asked = error.retry_after_seconds
            seconds = DEFAULT_PAUSE_SECONDS if asked is None else min(asked, MAX_PAUSE_SECONDS)
            until = trio.current_time() + seconds
            self._pause = _Pause(error, max(until, self._pause.until) if self._pause else until)
            self._ramp.slow_down()

    def _gap_seconds(self) -> float:
        """The time between two probes: a fifth of the outage's age, within limits."""
        if not (self._trouble and self._parked_runs) or self._trouble.confirmed_at is None:
            return _SHORTEST_GAP_SECONDS
        age = self._trouble.confirmed_at - self._trouble.since
        return min(max(age / 5, _SHORTEST_GAP_SECONDS), _LONGEST_GAP_SECONDS)

    def _next_probe_at(self, gap_seconds: float) -> float:
        confirmed_at = self._trouble.confirmed_at if self._trouble else None
        due = -math.inf if confirmed_at is None else confirmed_at + gap_seconds
        return max(due, self._pause.until) if self._pause else due

    def _probe_if_due(self, gap_seconds: float) -> _Probe | None:
        """The probe in flight, which this starts if one is due."""
        now = trio.current_time()
        if self._trouble and not self._probe and now >= self._next_probe_at(gap_seconds):
            self._probe = _Probe(now, trio.Event())
            self._start_task(self._send_probe)
        return self._probe

    async def _send_probe(self) -> None:
        error = await _failure_of_probe(self._model)
        trouble, probe, ref = self._trouble, self._probe, self._model.info.ref
        assert trouble is not None
        assert probe is not None
        now, was_out = trio.current_time(), self.cause is not None
        if error:
            if not was_out:
                logger.warning("%s is out, and is probed until it is back. %s", ref, error)
            self._trouble = _Trouble(error, trouble.since, now)
            self._pause_if_asked(error)
        else:
            if was_out:
                logger.info("%s is back after %d s", ref, now - trouble.since)
                self.came_back_at = now
                self._ramp.slow_down()
            self._trouble, self._failures = None, 0
            self._back.unpark_all()
        self._probe = None
        probe.done.set()


async def _failure_of_probe(model: Model) -> ModelError | None:
    """An error that no outage would explain is a pass, so that runs meet it for themselves."""
    request = ModelRequest("", [UserMessage(PROBE_TEXT)], max_output_tokens=16)
    try:
        with trio.move_on_after(PROBE_SECONDS):
            await model.complete(request, lambda text: None)
            return None
    except Exception as error:  # A model of the user's own can raise anything.
        return error if isinstance(error, ModelError) and may_be_outage(error) else None
    return ModelError("timeout", f"{model.info.ref} gave no answer within {PROBE_SECONDS} s.")


class GuardedModel(ModelWrapper):
    """A model whose calls go through its `ModelHealth`. `on_answer` is told of each completion."""

    def __init__(self, inner: Model, health: ModelHealth, on_answer: Callable[[], None]) -> None:
        super().__init__(inner)
        self._health, self._on_answer = health, on_answer

    def around(self, inner: Model) -> "GuardedModel":
        """The same guard, around a wrapper that should see only the calls that are sent."""
        return GuardedModel(inner, self._health, self._on_answer)

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        completion = await self._health.call(self.inner, request, on_text)
        self._on_answer()
        return completion
