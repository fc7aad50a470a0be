"""Seeded trials. Each seed turns on only some of the faults, so that none masks the others."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, get_args

import trio

from turnkeeper.config.schema import QueueMode
from turnkeeper.runtime.supervision.supervisor import RESTART_SECONDS
from turnkeeper.testing.chaos.checker.ledger import BOTH_MODELS, DAY_MS, NEVER
from turnkeeper.testing.chaos.checker.outages import PASSING_KINDS
from turnkeeper.testing.chaos.clients import MAIN, ROUTES, Clients, verdicts_for
from turnkeeper.testing.chaos.outsiders import Fate
from turnkeeper.testing.chaos.provider import POISON, USE_A_TOOL
from turnkeeper.testing.chaos.stage import STALE_MS, InjectedError, Settings
from turnkeeper.testing.chaos.trial import Action, Blow, Report, Trial, run_trial
from turnkeeper.testing.chaos.waits import PLACE_AN_ORDER
from turnkeeper.testing.machine import Step

T = TypeVar("T")

Weights = dict[Callable[[], object], float]

MOVES = 60
MAX_JUMPS = 3
_SESSIONS = (MAIN, *ROUTES, "agent:main:dashboard:d1", "agent:main:cron:job")
_OUTAGE_SECONDS = (2, 2, 8, 8, 8, 8, 30, 30, 120, 600)
_WEEK_SECONDS = 7 * 24 * 3600
_RIVALS: Sequence[Callable[..., Any]] = (Clients.send, Clients.send, Clients.reset, Clients.abort)
_CALL_FAULTS = {
    "provider error": 0.15,
    "429": 0.05,
    "hung model": 0.02,
    "overflow": 0.04,
    "bad summary": 0.3,
    "refused call": 0.15,
    "markup": 0.3,
    "unfinished message": 0.15,
    "filter": 0.05,
    "slow tool": 0.4,
    "failing tool": 0.2,
}


def run_seed(seed: int) -> Report:
    return run_trial(f"seed {seed}", seed, settings_of(seed), FileMoves.play)


def settings_of(seed: int) -> Settings:
    chance = random.Random(f"settings {seed}")
    return Settings(
        queue_mode=chance.choice(get_args(QueueMode)),
        queue_cap=chance.choice((3, 100, 100)),
        resets_daily=chance.random() < 0.7,
        outage_seconds=chance.choice((0, 20, 1800, 1800)),
        rotates=chance.random() < 0.5,
        safeguard=chance.random() < 0.3,
        max_concurrent=chance.choice((2, 16, 16)),
        max_hold_ms=chance.choice((500, 3000, 60_000)),
        disk_seconds=chance.choice((0, 0.005, 0.1)),
        model_seconds=chance.choice((0.01, 0.2, 0.8)),
        rates={fault: rate for fault, rate in _CALL_FAULTS.items() if chance.random() < 0.4},
        wait_seconds=chance.choice((0, 0, 0, 4, 20, _WEEK_SECONDS, _WEEK_SECONDS)),
        searches=chance.random() < 0.15,
    )


class Moves:
    """The moves that suit any storage.

    To add one, give `Clients` a method that records its call, and give it a weight in `optional`.
    """

    def __init__(self, trial: Trial, nursery: trio.Nursery) -> None:
        self._trial, self._nursery, self._random = trial, nursery, trial.random
        self._ledger, self._simulation = trial.ledger, trial.simulation
        self._sessions = self._random.sample(_SESSIONS, self._random.randint(2, len(_SESSIONS)))

    @classmethod
    async def play(cls, trial: Trial) -> None:
        chance, pace = trial.random, trial.random.choice((1, 4))
        trial.ledger.note(str(trial.settings))
        async with trio.open_nursery() as nursery:
            moves = cls(trial, nursery).chosen()
            for move in chance.choices(list(moves), list(moves.values()), k=MOVES):
                await trio.sleep(chance.choice((0, 0.01, 0.2, 0.8)) * chance.random() * pace)
                move()

    def chosen(self) -> Weights:
        """This seed's moves, and how often each is made."""
        each = self._for_a_session
        always = {self._send: 30.0, self._resend: 4, each(Clients.patch): 4, each(Clients.read): 3}
        if self._trial.settings.wait_seconds:
            always |= {self._send: 20, self._order: 12, self._decide: 10, self._read_wait: 3}
            always[self._pause] = always[each(Clients.say)] = self._pick((0, 3))
        if self._trial.settings.searches:
            always[each(Clients.search_all)] = 8
        optional = self.optional().items()
        return always | {move: n for move, n in optional if self._random.random() < 0.5}

    def optional(self) -> Weights:
        """A seed has each of these, or not, by the toss of a coin."""
        each = self._for_a_session
        return {
            self._abort: 4,
            self._command: 3,
            self._choose_mode: 2,
            self._fork: 2,
            each(Clients.reset): 2,
            each(Clients.compact): 3,
            self._navigate: 3,
            self._trim: 2,
            partial(self._edit, regenerates=False): 2,
            partial(self._edit, regenerates=True): 2,
            self._begin_outage: 1.5,
            self._poison: 1.5,
            self._retry: 4,
            self._restore: 2,
            each(Clients.append): 2,
            each(Clients.page): 1,
            lambda: self._ask(Clients.clean_up): 2,
            self._crash_actor: 2,
            lambda: self._ask(Clients.spoil_batch): 1,
            self._trial.restart: 1,
            partial(self._jump, "day", 17 * 3600): 1,
            **{partial(self._strike, blow): 2 for blow in ("kill", "power-cut")},
            **{partial(self._strike, blow): 1.5 for blow in ("io-error", "cancel")},
        }

    def _removals(self) -> Weights:
        return {
            self._for_a_session(Clients.delete): 1,
            self._for_a_session(Clients.erase): 1.5,
            partial(self._jump, "month", 31 * DAY_MS / 1000): 1,
        }

    def _session(self) -> str:
        """The first is the busiest."""
        forks = [
            call.session for call in self._ledger.calls if call.kind == "fork" and call.told < NEVER
        ]
        return self._pick([*self._sessions, *forks, *self._sessions[:1] * 3])

    def _pick(self, options: Sequence[T]) -> T:
        return self._random.choice(options)

    def _ask(self, action: Action) -> None:
        """Now, or in the middle of whatever the runtime does next."""

        def start(step: Step | None = None) -> None:
            self._trial.start(action)

        if self._random.random() < 0.3:
            self._simulation.at_step(self._random.randrange(60), start)
        else:
            start()

    async def _ask_soon(self, action: Action) -> None:
        await trio.sleep(self._random.uniform(0, self._trial.settings.model_seconds))
        self._ask(action)

    def _for_a_session(self, action: Callable[..., object]) -> Callable[[], None]:
        return lambda: self._ask(partial(action, session=self._session()))  # type: ignore[arg-type]

    def _send(self) -> None:
        text = self._pick(("", "", USE_A_TOOL)) + " words" * self._pick((2, 2, 150, 400))
        respond = self._random.random() > 0.1
        self._ask(partial(Clients.send, session=self._session(), text=text, respond=respond))

    def _order(self) -> None:
        self._ask(partial(Clients.send, session=self._session(), text=PLACE_AN_ORDER))

    def _decide(self) -> None:
        """Often twice at once: the same decision, or a rival one."""
        if waits := list(self._ledger.waits.values()):
            wait = self._pick(waits[-self._pick((1, 3, 50)) :])
            for _ in range(self._pick((1, 1, 2))):
                verdict = self._pick(verdicts_for(wait))
                self._ask(partial(Clients.decide, session=wait.session, wait=wait, verdict=verdict))

    def _pause(self) -> None:
        paused = self._pick((True, False))
        self._ask(partial(Clients.pause, session=self._session(), paused=paused))

    def _read_wait(self) -> None:
        if waits := list(self._ledger.waits.values()):
            wait = self._pick(waits)
            self._ask(partial(Clients.read_wait, session=wait.session, wait=wait))

    def _poison(self) -> None:
        """Sometimes from so many sessions that the model seems to be out."""
        for _ in range(self._pick((1, 1, 4))):
            self._ledger.fault("poisoned message", session := self._session())
            self._ask(partial(Clients.send, session=session, text=POISON))

    def _begin_outage(self) -> None:
        models = self._pick((BOTH_MODELS, BOTH_MODELS, BOTH_MODELS, "first", "second"))
        seconds = self._random.uniform(0.5, 1) * self._pick(_OUTAGE_SECONDS)
        self._ledger.fault("outage", value=models, seconds=seconds).result = self._pick(
            PASSING_KINDS
        )

    def _retry(self) -> None:
        messages = self._ledger.messages.values()
        if failed := [
            m for m in messages if m.ending and m.ending.status == "error" and not m.follows
        ]:
            self._ask(partial(Clients.retry, message=self._pick(failed[-2:])))

    def _resend(self) -> None:
        if messages := list(self._ledger.messages.values()):
            action = self._pick((Clients.resend, Clients.resend, Clients.misuse_key))
            self._ask(partial(action, message=self._pick(messages[-self._pick((2, 50)) :])))

    def _command(self) -> None:
        command, text = self._pick((("/stop", ""), ("/new", ""), ("/reset", "hi"), ("/status", "")))
        self._ask(partial(Clients.send, session=self._session(), text=text, command=command))

    def _abort(self) -> None:
        session = self._session()
        keys = [message.key for message in self._ledger.messages_of(session)[-2:]]
        self._ask(partial(Clients.abort, session=session, key=self._pick([None, None, *keys])))

    def _choose_mode(self) -> None:
        mode = self._pick(get_args(QueueMode))
        self._ask(partial(Clients.choose_mode, session=self._session(), mode=mode))

    def _fork(self) -> None:
        child = f"agent:main:dashboard:fork{self._random.getrandbits(32)}"
        self._ask(partial(Clients.fork, session=child, parent=self._session()))

    def _navigate(self) -> None:
        """Often with a rival, which comes while the summary is being written."""
        session, summary = self._session(), self._pick(("written", "written", "given", "none"))
        self._ask(partial(Clients.navigate, session=session, summary=summary))
        if self._random.random() < 0.5:
            self._nursery.start_soon(self._ask_soon, partial(self._pick(_RIVALS), session=session))

    def _edit(self, *, regenerates: bool) -> None:
        self._ask(partial(Clients.edit, session=self._session(), regenerates=regenerates))

    def _trim(self) -> None:
        max_lines = self._pick((3, 4, 7, 12, 10_000))
        self._ask(partial(Clients.trim, session=self._session(), max_lines=max_lines))

    def _restore(self) -> None:
        before = self._pick((False, True))
        self._ask(partial(Clients.restore, session=self._session(), before=before))

    def _crash_actor(self) -> None:
        def crash(step: Step) -> None:
            if self._trial.clients and ".jsonl" in step.path:
                self._ledger.fault("actor crash", value=f"at {step.path}", seconds=RESTART_SECONDS)
                raise InjectedError

        session = self._session()
        for _ in range(self._pick((1, 1, 1, 7))):  # Seven use up its budget of restarts.
            self._ask(partial(Clients.crash_actor, session=session))
        self._simulation.at_step(self._random.randrange(100), crash)

    def _jump(self, kind: str, seconds: float) -> None:
        """Not during a send, which could not know whether its key has expired."""
        clients, faults = self._trial.clients.values(), self._ledger.faults
        is_quiet = clients and not any(each.sending for each in clients)
        if is_quiet and faults["day"] + faults["month"] < MAX_JUMPS:
            self._ledger.fault(kind)
            self._simulation.clock.jump(seconds)

    def _strike(self, blow: Blow) -> None:
        if blow != "io-error" and self._random.random() < 0.3:
            self._trial.strike_now(blow)
        else:
            steps = self._random.randrange(self._pick((20, 150)))
            self._simulation.at_step(steps, partial(self._trial.strike, blow))


class FileMoves(Moves):
    """With those of other programs on the machine, and of its disk."""

    def optional(self) -> Weights:
        outsiders = self._trial.outsiders
        moves: Weights = {
            **super().optional(),
            self._hold_lock: 5,
            lambda: outsiders.damage_transcript(self._session()): 1,
            lambda: outsiders.add_field(self._session()): 2,
            outsiders.save_broken_file: 1,
            self._freeze: 1,
            partial(self._strike, "disk-full"): 2,
        }
        if self._random.random() < 0.3:  # A stale copy brings deleted rows back, as any edit may.
            moves[lambda: self._nursery.start_soon(outsiders.save_stale_copy)] = 4
        else:
            moves |= self._removals()
            moves[lambda: outsiders.delete_row(self._session())] = 1
        return moves

    def _hold_lock(self) -> None:
        fate = self._pick(get_args(Fate))
        self._nursery.start_soon(self._trial.outsiders.hold_lock, self._session(), fate)

    def _freeze(self) -> None:
        seconds = self._random.uniform(0.1, 1.5) * STALE_MS / 1000
        self._ledger.fault("frozen runtime", seconds=seconds)
        self._trial.nodes[0].process.freeze(seconds)
