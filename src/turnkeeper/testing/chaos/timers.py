"""Seeded trials of what the assistant starts: jobs and heartbeats, under crashes and outages.

Reminders, a job that always fails and a heartbeat with one alert all write to the operator's chat.
The runtime is killed and loses power, the model has outages that outlast parking, and the adapter
forgets to confirm. Afterwards the operator writes, and the model's request is checked too.
"""

from collections import Counter
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import trio

from turnkeeper.errors import ModelError, TurnkeeperError
from turnkeeper.models.model import ModelRequest
from turnkeeper.runtime.background.cron.jobs import AgentTurn, Delivery, NewJob
from turnkeeper.runtime.background.cron.schedule import At, Every, Schedule
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.sessions.routing import Inbound
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.focused import FocusedTrial, run_focused
from turnkeeper.testing.chaos.trial import Report
from turnkeeper.testing.disk import SimulatedDisk
from turnkeeper.testing.machine import Step
from turnkeeper.testing.model import Line, ScriptedModel, call
from turnkeeper.testing.simulation import Fault, Simulation
from turnkeeper.tools.context import ToolContext
from turnkeeper.transcript.entries import iso_time
from turnkeeper.transcript.messages import ToolResultMessage

_OPERATOR, _STRANGER = Inbound("slack", "u42"), Inbound("slack", "u17")
_REMINDERS = ("tablets", "permit", "boiler")
_ALERT, _CHECK = "The fern is dry.", "Check the fern."
_CONFIG = {
    "agents": {
        "defaults": {
            "outageSeconds": 20,
            "heartbeat": {"every": "30s", "target": "last", "prompt": _CHECK},
        }
    },
    "commands": {"ownerAllowFrom": ["slack:u42"]},
}
_FAULTY_SECONDS = 150
_CALM_SECONDS = 400
"""Longer than the pause before a reminder's fourth attempt."""
_MOST_CRASHES = 2
"""A run that three crashes interrupt is given up, which is not what this trial is about."""


def run_timers_seed(seed: int) -> Report:
    return run_focused(seed, _Trial)


class _Trial(FocusedTrial):
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._random = simulation, simulation.random
        super().__init__()
        self._model = ScriptedModel(otherwise=self._answer, seconds=0.5)
        self._outage = (0.0, 0.0)
        self._delivered: dict[str, tuple[str, str]] = {}
        """By delivery id, its peer and text."""
        self._tool_runs = Counter[str]()
        self._disk = SimulatedDisk(simulation)

    async def play(self) -> None:
        await self._prepare()
        calm_at = trio.current_time() + _FAULTY_SECONDS
        if self._random.random() < 0.7:
            begins = trio.current_time() + self._random.uniform(0, 40)
            self._outage = (begins, begins + self._random.uniform(5, 100))
            self.faults["outage"] += 1
        for _ in range(self._random.randint(0, _MOST_CRASHES)):
            await self._live(calm_at, self._random.choice(("kill", "power-cut")))
            await trio.sleep(self._random.uniform(0, 10))
        await self._live(calm_at + _CALM_SECONDS, None)
        self._simulation.cut_power()
        async with self._open() as runtime:
            await self._check(runtime)

    def _open(self) -> AbstractAsyncContextManager[Runtime]:
        self._disk = SimulatedDisk(self._simulation)
        options: dict[str, Any] = {
            "models": [self._model],
            "tools": [self.prepare],
            "disk": self._disk,
        }
        return self._simulation.open_runtime(config=_CONFIG, **options)

    async def _prepare(self) -> None:
        async with self._open() as runtime:
            for chat in (_OPERATOR, _STRANGER):
                await (await runtime.route(chat).send("Hello")).reply()
            jobs: dict[str, Schedule] = {"doomed": Every(10_000)}
            for name in _REMINDERS:
                jobs[name] = At(
                    iso_time(runtime.clock.now_ms() + self._random.randint(1, 60) * 1000)
                )
            for name, schedule in jobs.items():
                payload, delivery = AgentTurn(f"Remind: {name}"), Delivery("announce")
                job = NewJob(name=name, schedule=schedule, payload=payload, delivery=delivery)
                await runtime.cron.add(job, name)

    async def _live(self, until: float, fault: Fault | None) -> None:
        """Run a runtime and an adapter until that time, or until `fault` strikes at some step."""

        def strike(step: Step) -> None:
            if fault:
                self.note(f"{fault} at {step.action} {step.path}")
                self.faults[fault.replace("-", " ")] += 1
                self._simulation.strike(fault, step)

        self._simulation.at_step(self._random.randrange(700), strike)
        with suppress(ProcessLookupError):
            async with self._open() as runtime:
                with trio.move_on_at(until), suppress(TurnkeeperError):
                    await self._adapt(runtime, forgets=fault is not None)

    async def _adapt(self, runtime: Runtime, *, forgets: bool) -> None:
        async for delivery in (deliveries := runtime.deliveries()):
            if self._disk.process.alive:
                self.note(f"delivery {delivery.id} to {delivery.route.peer}: {delivery.text}")
                self._delivered[delivery.id] = (delivery.route.peer, delivery.text)
            if forgets and self._random.random() < 0.3:
                self.faults["unconfirmed"] += 1
            else:
                await deliveries.confirm(delivery)

    async def prepare(self, context: ToolContext, name: str) -> str:
        """Do something that must not be done twice."""
        if self._disk.process.alive:
            self.note(f"tool for {name}")
            self._tool_runs[name] += 1
        await trio.sleep(self._random.uniform(0, 15))
        return "Done."

    def _answer(self, request: ModelRequest) -> Line:
        asked, last = request.messages[0].text, request.messages[-1]
        if self._outage[0] <= trio.current_time() < self._outage[1]:
            return ModelError("overloaded", "Busy.")
        if last.text == _CHECK:
            return self._random.choice(("NO_REPLY", "HEARTBEAT_OK", _ALERT, _ALERT))
        if not asked.startswith("Remind: "):
            return "Hi."
        if (name := asked.removeprefix("Remind: ")) == "doomed":
            return ModelError("billing", "No credit.")
        has_prepared = any(isinstance(each, ToolResultMessage) for each in request.messages)
        return f"Time for the {name}." if has_prepared else call("prepare", name=name)

    async def _check(self, runtime: Runtime) -> None:
        require, once = self.verdict.require, Promise.ONCE_IN_ORDER
        await (await runtime.route(_OPERATOR).send("Yes please")).reply()
        asked = next(
            r for r in reversed(self._model.requests) if r.messages[-1].text == "Yes please"
        )
        context = "\n".join(message.text for message in asked.messages)
        texts = Counter(text for peer, text in self._delivered.values() if peer == _OPERATOR.peer)
        notices = [text for text in texts if "doomed" in text]
        require(once, len(notices) == 1, f"the failing job's notices were {notices}")
        for text in (*(f"Time for the {name}." for name in _REMINDERS), _ALERT, *notices):
            lost_to = Promise.OUTAGE if self.faults["outage"] else Promise.DURABLE
            require(lost_to, texts[text], f"{text!r} never arrived")
            require(once, texts[text] < 2, f"{text!r} arrived {texts[text]} times")
            stored = context.count(text)
            require(Promise.DURABLE, stored == 1, f"the chat's context has {text!r} {stored} times")
        require(once, len(texts) == len(_REMINDERS) + 3, f"the operator got {dict(texts)}")
        require(once, max(self._tool_runs.values(), default=0) < 2, f"tools ran {self._tool_runs}")
        others = [text for peer, text in self._delivered.values() if peer != _OPERATOR.peer]
        require(Promise.NO_LOSS_OR_LEAK, others == ["Hi."], f"the stranger got {others}")
        beats = [r for r in self._model.requests if r.messages[-1].text == _CHECK]
        most = max(sum(each.text == _CHECK for each in beat.messages) for beat in beats)
        require(Promise.VALID_REQUEST, most <= 2, f"a request held {most} check-ins")
