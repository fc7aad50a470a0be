"""Every step: each scenario is played once for each fault at each of its steps on the disk."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import trio

from turnkeeper.testing.chaos.checker.ledger import DAY_MS
from turnkeeper.testing.chaos.clients import MAIN, Clients
from turnkeeper.testing.chaos.provider import USE_A_TOOL
from turnkeeper.testing.chaos.stage import Settings
from turnkeeper.testing.chaos.trial import Action, Blow, Report, Trial, run_trial
from turnkeeper.testing.chaos.waits import PLACE_AN_ORDER
from turnkeeper.testing.machine import Step

Script = Callable[[Trial], Awaitable[None]]

_SEED = 1
_QUIET_SECONDS = 2  # For housekeeping, and for the store to be rewritten.
_ROUTED = "agent:main:slack:direct:u42"
_CRON = "agent:main:cron:job"
_GROWING = ("create", "write", "commit", "sync")
_CHANGING = (*_GROWING, "truncate", "rename", "remove")


class Scenario(NamedTuple):
    prepare: Script
    act: Script
    settings: Settings = Settings()


class Case(NamedTuple):
    scenario: str
    fault: Blow | Literal["abort"]
    step: int

    def __str__(self) -> str:
        return f"{self.scenario}, {self.fault} at step {self.step}"


def _says(*texts: str, session: str = _ROUTED) -> Script:
    async def script(trial: Trial) -> None:
        for text in texts:
            await trial.do(partial(Clients.send, session=session, text=text))
            await trial.rest()

    return script


def _does(action: Action) -> Script:
    return lambda trial: trial.do(action)


async def _nothing(trial: Trial) -> None:
    return


async def _three_in_a_row(trial: Trial) -> None:
    for text in (USE_A_TOOL, "and", "also"):
        await trial.do(partial(Clients.send, session=_ROUTED, text=text))
        await trio.sleep(0.02)


async def _edit_and_patch(trial: Trial) -> None:
    trial.outsiders.add_field(_ROUTED)
    await trial.do(partial(Clients.patch, session=_ROUTED))


async def _grow_old(trial: Trial) -> None:
    for session in (_CRON, _ROUTED, MAIN):
        await _says("hello", session=session)(trial)
    await trial.do(partial(Clients.reset, session=_CRON))
    await trio.sleep(2)
    trial.ledger.fault("month")
    trial.simulation.clock.jump(31 * DAY_MS / 1000)


async def _approve(trial: Trial) -> None:
    (wait,) = trial.ledger.waits.values()
    await trial.do(partial(Clients.decide, session=_ROUTED, wait=wait, verdict="approved"))


_HELLO, _ORDER, _LONG = _says("hello"), _says(PLACE_AN_ORDER), "words " * 500
SCENARIOS = {
    "tool": Scenario(_nothing, _says(USE_A_TOOL)),
    "rotation": Scenario(_says(_LONG), _says(_LONG * 2), Settings(rotates=True)),
    "compact": Scenario(_says(_LONG), _does(partial(Clients.compact, session=_ROUTED))),
    "reset": Scenario(
        _HELLO, _does(partial(Clients.send, session=_ROUTED, text="hi", command="/reset"))
    ),
    "job": Scenario(_nothing, _ORDER, Settings(wait_seconds=3600, order=("job", None))),
    "approval": Scenario(_ORDER, _approve, Settings(wait_seconds=3600, order=("pay", "operator"))),
    "fork": Scenario(_HELLO, _does(partial(Clients.fork, session=MAIN, parent=_ROUTED))),
    "rewrite": Scenario(_HELLO, _edit_and_patch),
    "clean-up": Scenario(_grow_old, _does(Clients.clean_up)),
    **{
        mode: Scenario(_nothing, _three_in_a_row, Settings(queue_mode=mode))
        for mode in ("followup", "collect", "steer", "interrupt")
    },
}


def steps_of(scenario: str) -> list[Step]:
    """What the scenario does on the disk when nothing goes wrong."""
    steps: list[Step] = []

    async def script(trial: Trial) -> None:
        await _play(trial, scenario, lambda: trial.simulation.watchers.append(steps.append))
        trial.simulation.watchers.remove(steps.append)

    run_trial(scenario, _SEED, SCENARIOS[scenario].settings, script)
    return steps


def cases_of(scenario: str) -> Iterator[Case]:
    """A crash before a read leaves what a crash before the next change does, so it is left out."""
    for number, step in enumerate(steps_of(scenario)):
        yield Case(scenario, "io-error", number)
        if step.action in _CHANGING:
            yield from (Case(scenario, fault, number) for fault in ("kill", "power-cut"))
        if step.action in _GROWING:
            yield Case(scenario, "disk-full", number)
        yield from (Case(scenario, fault, number) for fault in ("abort", "cancel"))


def run_case(case: Case) -> Report:
    async def script(trial: Trial) -> None:
        def strike(step: Step) -> None:
            # Each case starts alike, and so would tear alike.
            trial.simulation.chance.seed(case.step)
            if case.fault != "abort":
                trial.strike(case.fault, step)
            elif trial.start(partial(Clients.abort, session=_ROUTED)):
                trial.ledger.faults["abort"] += 1

        await _play(trial, case.scenario, partial(trial.simulation.at_step, case.step, strike))

    return run_trial(str(case), _SEED, SCENARIOS[case.scenario].settings, script)


async def _play(trial: Trial, scenario: str, arm: Callable[[], None]) -> None:
    await SCENARIOS[scenario].prepare(trial)
    await trio.sleep(_QUIET_SECONDS)
    arm()
    await SCENARIOS[scenario].act(trial)
    await trial.rest()
    await trio.sleep(_QUIET_SECONDS)
