"""One trial: a script plays against a runtime that is started again whenever it stops."""

import hashlib
import logging
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal
from unittest.mock import patch

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.tasks import open_services
from turnkeeper.testing.chaos.checker.ledger import EVERY_SESSION, NEVER, Message
from turnkeeper.testing.chaos.checker.requests import check_requests
from turnkeeper.testing.chaos.checker.rows import check_rows
from turnkeeper.testing.chaos.checker.runs import check_runs
from turnkeeper.testing.chaos.checker.stored import check_stored
from turnkeeper.testing.chaos.checker.verdict import Promise, Violation
from turnkeeper.testing.chaos.clients import GROUP, ROUTES, THREAD, Clients
from turnkeeper.testing.chaos.outsiders import Outsiders
from turnkeeper.testing.chaos.provider import Provider
from turnkeeper.testing.chaos.stage import STORE, InjectedError, Settings, Stage
from turnkeeper.testing.machine import Step
from turnkeeper.testing.simulation import STATE_DIR, Fault, Simulation, simulate

Action = Callable[[Clients], Awaitable[object]]
Blow = Fault | Literal["cancel"]
"""`cancel` is what Ctrl-C does to a program: its runtime's block is cancelled."""

PATIENCE_SECONDS = 900
_HOUSEKEEPING_SECONDS = 20
_NAMES = {"power-cut": "power cut", "disk-full": "disk full", "io-error": "I/O error"}
_QUIET_STEPS = ("stat", "list", "open", "read", "lock")


@dataclass
class Report:
    name: str
    violations: list[Violation]
    faults: Counter[str]
    checks: Counter[Promise]
    digest: str
    """Of the trace."""
    trace: list[str]


class Trial(Stage):
    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        super().__init__(simulation, settings)
        self.outsiders, self._provider = Outsiders(self), Provider(self)
        self.clients: Clients | None = None
        self._scope, self._stop, self._finished = trio.CancelScope(), trio.Event(), False
        self.ledger.peers = {session: route.peer for session, route in ROUTES.items()}
        self.ledger.parents[THREAD] = GROUP
        simulation.latency_seconds = settings.disk_seconds
        simulation.watchers.append(self._watch)

    # For scripts

    async def do(self, action: Action) -> None:
        """Once the runtime is up, take `action` to its end or to the runtime's."""
        await self._until(lambda: self.clients and self.is_up, "the runtime did not start")
        assert self.clients is not None
        await self.clients.start(action).wait()

    async def rest(self) -> None:
        messages = self.ledger.messages.values()
        await self._until(lambda: not any(m.is_awaited for m in messages), "a run never ended")

    def strike(self, blow: Blow, step: Step) -> None:
        self.ledger.fault(_NAMES.get(blow, blow), value=f"at {step.action} {step.path}")
        if blow == "cancel":
            self._scope.cancel()
        else:
            self.simulation.strike(blow, step)

    def strike_now(self, blow: Blow) -> None:
        if self.is_up:
            self.strike(blow, Step(self.process.pid, "stat", "no step"))

    def restart(self) -> None:
        self.ledger.fault("clean stop")
        self._stop.set()

    # The rest is the frame.

    async def play(self, script: Callable[["Trial"], Awaitable[None]]) -> None:
        with trio.move_on_after(3 * PATIENCE_SECONDS) as patience:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._serve)
                await self._next_life(None)
                await script(self)
                await self._settle()
        if self.verdict.require(Promise.OWN_TROUBLE, not patience.cancelled_caught, "it hung"):
            self._check()

    async def _serve(self) -> None:
        while not self._finished:
            self.outsiders.undo_mistake()
            self._scope, self._stop, started = (
                trio.CancelScope(),
                trio.Event(),
                len(self.ledger.trace),
            )
            try:
                await self._live()
            except* (TurnkeeperError, ProcessLookupError) as errors:
                self.ledger.note(f"the runtime stopped: {errors.exceptions[0]}")
                faults = self.ledger.find("", "I/O error", "disk full")
                has_cause = any(f.asked > started or f.kind == "disk full" for f in faults)
                self.require(Promise.OWN_TROUBLE, has_cause, f"it stopped: {errors.exceptions}")
            held = [path for _, path in self.process.descriptors.values()]
            self.require(Promise.OWN_TROUBLE, not held, f"the runtime left {held} open")
            self.process.kill()
            self.witness.look_over_transcripts()
            await trio.sleep(self.random.uniform(0.01, 0.5))

    async def _live(self) -> None:
        provider = self._provider
        self.ledger.ask("start", EVERY_SESSION)
        self.is_starting = True
        async with open_services() as nursery:
            with ExitStack() as listening, self._scope:
                try:
                    async with self.simulation.open_runtime(
                        config=self.settings.config,
                        models=provider.models,
                        tools=[provider.work],
                        plugins=[provider.plugin],
                        instructions=provider.instructions,
                        drain_seconds=1,
                    ) as runtime:
                        self.is_starting = False
                        self.clients = clients = Clients(self, runtime, nursery)
                        listening.enter_context(runtime.listen(clients.hear))
                        clients.reconnect()
                        await self._stop.wait()
                finally:
                    self.clients = None

    async def _settle(self) -> None:
        """Stop the faults, cut the power once more, and see that every session can carry on."""
        self.is_calm = True
        self.simulation.disarm()
        self.simulation.fill_disk(0)
        if self._stop.is_set() or self._scope.cancel_called or not self.is_up:
            await self._next_life(self.clients)
        await self.rest()
        self.strike_now("power-cut")
        await self._next_life(self.clients)
        ledger = self.ledger
        for fork in [call for call in ledger.calls if call.kind == "fork" and call.told == NEVER]:
            await self.do(partial(Clients.fork, session=fork.session, parent=str(fork.value)))
        for message in list(ledger.messages.values()):
            if self.random.random() < 0.5:
                await self.do(partial(Clients.resend, message=message))
        await self.rest()
        async with trio.open_nursery() as nursery:
            for session in dict.fromkeys(message.session for message in ledger.messages.values()):
                nursery.start_soon(self._probe, session)
        await trio.sleep(1)  # For the deliveries.
        with trio.move_on_after(_HOUSEKEEPING_SECONDS):
            while self._locks():  # noqa: ASYNC110
                await trio.sleep(0.25)
        locks = self._locks()
        self.require(Promise.OWN_TROUBLE, not locks, f"the idle runtime holds {locks}")
        self._finished = True
        self._stop.set()

    def _locks(self) -> list[str]:
        return [path for _, path in self.process.descriptors.values() if ".jsonl.lock" in path]

    async def _next_life(self, before: Clients | None) -> None:
        await self._until(lambda: self.clients not in (None, before), "the runtime did not start")

    async def _probe(self, session: str) -> None:
        sent: list[Message] = []

        async def probe(clients: Clients) -> None:
            await clients.read(session)
            sent.append(await clients.send(session, "Are you there?"))

        async def is_answered() -> bool:
            await self.do(probe)
            await self.rest()
            return any(each.ending and each.ending.status in ("reply", "silence") for each in sent)

        if not await is_answered():
            await trio.sleep(10)  # Its queue may be full of messages that wait to be stored.
            answered = not sent and await is_answered()
            self.require(Promise.OWN_TROUBLE, answered, f"{session} does not answer any more")

    async def _until(self, condition: Callable[[], object], otherwise: str) -> None:
        deadline = trio.current_time() + PATIENCE_SECONDS
        while not condition():
            if trio.current_time() > deadline:
                self.verdict.require(Promise.OWN_TROUBLE, False, otherwise)
                await trio.sleep_forever()
            await trio.sleep(0.25)

    def _watch(self, step: Step) -> None:
        if step.action not in _QUIET_STEPS:
            self.ledger.note(f"    {step.pid} {step.action} {step.path.rpartition('/')[2]}")
            self.witness.step(*step)

    def _check(self) -> None:
        self.simulation.cut_power()
        files = self.files.under(STATE_DIR)
        check_runs(self.ledger, self.verdict)
        check_requests(self.ledger, self.verdict)
        check_stored(self.ledger, self.verdict, files)
        check_rows(self.ledger, self.verdict, files.get(STORE, b"{}"))


class _Log(logging.Handler):
    """Puts the runtime's log in the trace. An exception that nobody foresaw is a violation."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(logging.WARNING)
        self._trial = trial

    def emit(self, record: logging.LogRecord) -> None:
        if self._trial.is_up:
            self._trial.ledger.note(f"log: {record.getMessage()}")
            if record.exc_info and (error := record.exc_info[1]):
                bugs = BaseExceptionGroup("", [error]).split((TurnkeeperError, InjectedError))[1]
                self._trial.require(
                    Promise.OWN_TROUBLE, not bugs, _described(error) if bugs else ""
                )


def run_trial(
    name: str, seed: int, settings: Settings, script: Callable[[Trial], Awaitable[None]]
) -> Report:
    async def main(simulation: Simulation) -> Trial:
        trial = Trial(simulation, settings)
        with _logging_to(_Log(trial)):
            try:
                await trial.play(script)
            except Exception as error:
                trial.verdict.require(Promise.OWN_TROUBLE, False, _described(error))
        return trial

    # Plugins that happen to be installed would make a seed mean something else on each machine.
    with patch("importlib.metadata.entry_points", lambda **selection: ()):
        trial = simulate(main, seed=seed)
    trace, verdict = trial.ledger.trace, trial.verdict
    digest = hashlib.sha256("\n".join(trace).encode()).hexdigest()[:16]
    return Report(name, verdict.violations, trial.ledger.faults, verdict.checks, digest, trace)


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("turnkeeper")
    with patch.multiple(logger, handlers=[handler], propagate=False):
        yield


def _described(error: BaseException) -> str:
    return f"an unforeseen error:\n{''.join(traceback.format_exception(error))}"
