"""One trial: a script plays against a runtime that is started again whenever it stops."""

import gc
import hashlib
import logging
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeVar
from unittest.mock import patch

import trio

from turnkeeper.config.load import load_config
from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.background.expiry import RETRY_SECONDS
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.tasks import open_services
from turnkeeper.testing.chaos.checker.calls import check_calls
from turnkeeper.testing.chaos.checker.ledger import (
    EVERY_SESSION,
    NEVER,
    OUT_OF_TOUCH,
    Call,
    Message,
)
from turnkeeper.testing.chaos.checker.locks import LockWitness
from turnkeeper.testing.chaos.checker.outages import check_outages
from turnkeeper.testing.chaos.checker.requests import check_requests
from turnkeeper.testing.chaos.checker.retries import check_retries
from turnkeeper.testing.chaos.checker.rewinds import check_withdrawn
from turnkeeper.testing.chaos.checker.rows import check_rows
from turnkeeper.testing.chaos.checker.runs import check_runs
from turnkeeper.testing.chaos.checker.stored import check_stored
from turnkeeper.testing.chaos.checker.usage import SAVED_WITHIN_SECONDS, check_usage
from turnkeeper.testing.chaos.checker.verdict import Promise, Violation
from turnkeeper.testing.chaos.checker.waits import check_waits
from turnkeeper.testing.chaos.clients import GROUP, ROUTES, THREAD, Clients
from turnkeeper.testing.chaos.outsiders import Outsiders
from turnkeeper.testing.chaos.provider import Provider
from turnkeeper.testing.chaos.stage import (
    STALE_MS,
    STORE,
    InjectedError,
    Node,
    Settings,
    Stage,
    current_node,
)
from turnkeeper.testing.clock import JumpingClock
from turnkeeper.testing.machine import Step
from turnkeeper.testing.simulation import FULL_SECONDS, STATE_DIR, Fault, Simulation, simulate

T = TypeVar("T")
AnyTrial = TypeVar("AnyTrial", bound="Trial")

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


class Begun(NamedTuple):
    """An action that a client has begun."""

    node: Node
    done: trio.Event


class Trial(Stage):
    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        super().__init__(simulation, settings)
        self.outsiders = Outsiders(self)
        self.clients: dict[Node, Clients] = {}
        """Of each node whose runtime has started and not yet stopped."""
        self._config = load_config(STATE_DIR, settings.config, environ={})
        self._finished = False
        self._lock_witness = LockWitness(
            self.verdict, self.files, simulation.clock.now_ms, STALE_MS
        )
        self.ledger.peers = {session: route.peer for session, route in ROUTES.items()}
        self.ledger.parents[THREAD] = GROUP
        simulation.latency_seconds = settings.disk_seconds
        simulation.watchers.append(self._watch)

    # For scripts

    def start(self, action: Action, node: Node | None = None) -> Begun | None:
        """Have a client begin `action`, if the runtime is up."""
        node = node or self.nodes[0]
        return Begun(node, self.clients[node].start(action)) if self.is_serving(node) else None

    def is_serving(self, node: Node) -> bool:
        return node in self.clients and node.is_up

    async def do(self, action: Action) -> None:
        """Once the runtime is up, take `action` to its end or to the runtime's."""
        begun = await self._until(lambda: self.start(action), "the runtime did not start")
        await begun.done.wait()

    async def rest(self) -> None:
        messages = self.ledger.messages.values()
        await self._until(lambda: not any(m.is_awaited for m in messages), "a run never ended")

    def strike(self, blow: Blow, step: Step) -> None:
        # After a failed sync the runtime refuses all writes, until it has stopped.
        seconds = FULL_SECONDS if blow in ("disk-full", "io-error") else 0
        where = f"{step.pid} at {step.action} {step.path}"
        self.ledger.fault(_NAMES.get(blow, blow), value=where, seconds=seconds)
        if blow == "cancel":
            next(node for node in self.nodes if node.process.pid == step.pid).scope.cancel()
        else:
            self.simulation.strike(blow, step)

    def strike_now(self, blow: Blow) -> None:
        if (node := self.random.choice(self.nodes)).is_up:
            self.strike(blow, Step(node.process.pid, "stat", "no step"))

    def restart(self) -> None:
        self.ledger.fault("clean stop")
        self.random.choice(self.nodes).stop.set()

    async def play(self, script: Callable[[Self], Awaitable[None]]) -> None:
        with trio.move_on_after(3 * PATIENCE_SECONDS) as patience:
            async with trio.open_nursery() as nursery:
                for node in self.nodes:
                    nursery.start_soon(self._serve, node)
                await self._all_serving()
                await script(self)
                await self._settle()
        if self.verdict.require(Promise.OWN_TROUBLE, not patience.cancelled_caught, "it hung"):
            self._check()

    # What a trial with another storage changes

    def _storage_options(self) -> dict[str, Any]:
        """For `open_runtime`."""
        return {}

    def _listening(
        self, node: Node, runtime: Runtime, clients: Clients
    ) -> AbstractContextManager[None]:
        """The block in which the node's clients hear the runtime's events."""
        return runtime.listen(clients.hear)

    def _down_seconds(self) -> float:
        """How long a node stays down."""
        return self.random.uniform(0.01, 0.5)

    def _may_stop(self, started: Call) -> bool:
        """Whether a runtime had, since it `started`, a reason to stop by itself."""
        faults = self.ledger.find("", "I/O error", "disk full")
        return any(fault.ends_seconds >= started.asked_seconds for fault in faults)

    async def _end_faults(self) -> None:
        self.is_calm = True
        self.simulation.disarm()
        self.simulation.fill_disk(0)
        lasting = self.ledger.find(EVERY_SESSION, "outage", *OUT_OF_TOUCH)
        await trio.sleep_until(max((fault.ends_seconds for fault in lasting), default=0))

    # The frame

    async def _serve(self, node: Node) -> None:
        current_node.set(node)
        provider = Provider(self, node)
        while not self._finished:
            self.outsiders.undo_mistake()
            started = self.ledger.ask("start", EVERY_SESSION, str(node.process.pid))
            try:
                await self._live(node, provider)
            except* (TurnkeeperError, ProcessLookupError) as errors:
                self.ledger.note(f"the runtime stopped: {errors.exceptions[0]}")
                has_cause = self._may_stop(started)
                node.require(Promise.OWN_TROUBLE, has_cause, f"it stopped: {errors.exceptions}")
            held = [path for _, path in node.process.descriptors.values()]
            node.require(Promise.OWN_TROUBLE, not held, f"the runtime left {held} open")
            node.process.kill()
            self.witness.look_over_transcripts()
            await trio.sleep(0 if self._finished else self._down_seconds())
            node.renew()

    async def _live(self, node: Node, provider: Provider) -> None:
        self.is_starting = True
        async with open_services() as nursery:
            with ExitStack() as listening, node.scope:
                try:
                    async with self.simulation.open_runtime(
                        config=self._config,
                        disk=node.disk,
                        models=provider.models,
                        tools=provider.tools,
                        plugins=[provider.plugin],
                        instructions=provider.instructions,
                        drain_seconds=1,
                        **self._storage_options(),
                    ) as runtime:
                        self.is_starting = False
                        self.clients[node] = clients = Clients(self, node, runtime, nursery)
                        listening.enter_context(self._listening(node, runtime, clients))
                        clients.reconnect()
                        await node.stop.wait()
                finally:
                    self.clients.pop(node, None)

    async def _settle(self) -> None:
        """Stop the faults, cut the power once more, and see that every session can carry on."""
        await self._end_faults()
        await self._all_serving()
        await self.rest()
        self.strike_now("power-cut")
        await self._all_serving()
        ledger = self.ledger
        for fork in [call for call in ledger.calls if call.kind == "fork" and call.told == NEVER]:
            await self.do(partial(Clients.fork, session=fork.session, parent=str(fork.value)))
        for session in dict.fromkeys(call.session for call in ledger.calls if call.kind == "pause"):
            await self.do(partial(Clients.pause, session=session, paused=False))
        for wait in list(ledger.waits.values()):  # A job's wait comes after that of its approval.
            await self.do(partial(Clients.close_wait, session=wait.session, wait=wait))
            await self.rest()
        await trio.sleep(2 * RETRY_SECONDS * bool(ledger.waits))  # For the outcomes that are owed.
        await self.rest()
        for message in list(ledger.messages.values()):
            if self.random.random() < 0.5:
                await self.do(partial(Clients.resend, message=message))
        await self.rest()
        async with trio.open_nursery() as nursery:
            for session in dict.fromkeys(message.session for message in ledger.messages.values()):
                nursery.start_soon(self._probe, session)
        await self._await_idleness()
        await trio.sleep(SAVED_WITHIN_SECONDS)
        await self.do(Clients.read_usage)
        self._finished = True
        for node in self.nodes:
            node.stop.set()

    async def _await_idleness(self) -> None:
        await trio.sleep(1)  # For the deliveries.
        with trio.move_on_after(_HOUSEKEEPING_SECONDS):
            while self._locks():  # noqa: ASYNC110
                await trio.sleep(0.25)
        locks = self._locks()
        self.verdict.require(Promise.OWN_TROUBLE, not locks, f"the idle runtime holds {locks}")

    def _locks(self) -> list[str]:
        """The lock files that the node has open, under any of their names."""
        files, held = self.files, dict(self.nodes[0].process.descriptors.values())
        named = [path for path in files.under("/") if files.find(path) in held]
        return [path for path in (*held.values(), *named) if ".jsonl.lock" in path]

    async def _all_serving(self) -> None:
        def is_steady(node: Node) -> bool:
            return self.is_serving(node) and node.is_steady

        await self._until(lambda: all(map(is_steady, self.nodes)), "the runtime did not start")

    async def _probe(self, session: str) -> None:
        sent: list[Message] = []

        async def probe(clients: Clients, session: str) -> None:
            await clients.read(session)
            sent.append(await clients.send(session, "Are you there?"))

        async def is_answered() -> bool:
            await self.do(partial(probe, session=session))
            await self.rest()
            return any(each.ending and each.ending.status in ("reply", "silence") for each in sent)

        if not await is_answered():
            await trio.sleep(10)  # Its queue may be full of messages that wait to be stored.
            answered = not sent and await is_answered()
            self.verdict.require(
                Promise.OWN_TROUBLE, answered, f"{session} does not answer any more"
            )

    async def _until(self, condition: Callable[[], T | None], otherwise: str) -> T:
        started = trio.current_time()
        while not (result := condition()):
            if (waited := trio.current_time() - started) > PATIENCE_SECONDS:
                self.verdict.require(Promise.OWN_TROUBLE, False, otherwise)
                await trio.sleep_forever()
            await trio.sleep(max(0.25, waited / 4))
        return result

    def _watch(self, step: Step) -> None:
        if step.action not in _QUIET_STEPS:
            self.ledger.note(f"    {step.pid} {step.action} {step.path.rpartition('/')[2]}")
            self._lock_witness.step(*step)

    def _check(self) -> None:
        self.simulation.cut_power()
        files = self.stored()
        check_runs(self.ledger, self.verdict)
        check_outages(self.ledger, self.verdict)
        check_usage(self.ledger, self.verdict)
        check_retries(self.ledger, self.verdict)
        check_requests(self.ledger, self.verdict)
        check_withdrawn(self.ledger, self.verdict)
        check_calls(self.ledger, self.verdict)
        check_stored(self.ledger, self.verdict, files)
        check_waits(self.ledger, self.verdict, files)
        check_rows(self.ledger, self.verdict, files.get(STORE, b"{}"))


class _Log(logging.Handler):
    """Puts the runtime's log in the trace. An exception that nobody foresaw is a violation."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(logging.WARNING)
        self._trial = trial

    def emit(self, record: logging.LogRecord) -> None:
        node = current_node.get(self._trial.nodes[0])
        if node.is_up:
            self._trial.ledger.note(f"log: {record.getMessage()}")
            if record.exc_info and (error := record.exc_info[1]):
                bugs = BaseExceptionGroup("", [error]).split((TurnkeeperError, InjectedError))[1]
                node.require(Promise.OWN_TROUBLE, not bugs, _described(error) if bugs else "")


def run_trial(
    name: str,
    seed: int,
    settings: Settings,
    script: Callable[[AnyTrial], Awaitable[None]],
    kind: Callable[[Simulation, Settings], AnyTrial] = Trial,  # type: ignore[assignment]
) -> Report:
    async def main(simulation: Simulation) -> Trial:
        trial = kind(simulation, settings)
        with _logging_to(_Log(trial)):
            try:
                await trial.play(script)
            except Exception as error:
                trial.verdict.require(Promise.OWN_TROUBLE, False, _described(error))
        return trial

    # Plugins that happen to be installed would make a seed mean something else on each machine.
    with patch("importlib.metadata.entry_points", lambda **selection: ()), _without_collector():
        trial = simulate(main, seed=seed, trio_clock=(clock := JumpingClock()))
    trace, verdict = trial.ledger.trace, trial.verdict
    verdict.require(Promise.OWN_TROUBLE, clock.spun_at is None, f"a task spun at {clock.spun_at}")
    digest = hashlib.sha256("\n".join(trace).encode()).hexdigest()[:16]
    return Report(name, verdict.violations, trial.ledger.faults, verdict.checks, digest, trace)


@contextmanager
def _without_collector() -> Iterator[None]:
    """A trial is short, so one collection after it is cheaper than many within it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("turnkeeper")
    with patch.multiple(logger, handlers=[handler], propagate=False):
        yield


def _described(error: BaseException) -> str:
    return f"an unforeseen error:\n{''.join(traceback.format_exception(error))}"
