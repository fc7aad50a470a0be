"""What all the players of one trial share."""

from collections import defaultdict
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import trio

from turnkeeper.testing.chaos.checker.ledger import (
    BOTH_MODELS,
    EVERY_SESSION,
    TURN_SECONDS,
    Call,
    Ledger,
)
from turnkeeper.testing.chaos.checker.transcripts import is_transcript
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.chaos.checker.witness import Witness
from turnkeeper.testing.disk import SimulatedDisk
from turnkeeper.testing.simulation import STATE_DIR, Simulation

SESSIONS = f"{STATE_DIR}/agents/main/sessions"
STORE = f"{SESSIONS}/sessions.json"
ACQUIRE_MS = 5500  # Like the default, it outlasts the grace of a lock file that a crash has torn.
STALE_MS = 7000


class InjectedError(Exception):
    """Stands for a bug."""


@dataclass(frozen=True)
class Settings:
    nodes: int = 1
    queue_mode: str = "followup"
    queue_cap: int = 100
    resets_daily: bool = True
    outage_seconds: int = 1800
    wait_seconds: int = 0
    """After how long a wait expires. With 0 there are no tools that wait."""
    searches: bool = False
    """Whether clients search all sessions, so that there is an index."""
    order: tuple[str, str | None] | None = None
    """The tool and the approver of every call that may wait, if they are not left to chance."""
    rotates: bool = False
    safeguard: bool = False
    max_concurrent: int = 16
    max_hold_ms: int = 3000
    disk_seconds: float = 0
    model_seconds: float = 0.1
    rates: Mapping[str, float] = field(default_factory=dict)
    """How likely each fault of a model or a tool is, at each call."""

    @property
    def config(self) -> dict[str, Any]:
        compaction = {
            "truncateAfterCompaction": self.rotates,
            "mode": "safeguard" if self.safeguard else "default",
            "timeoutSeconds": 5,
        }
        defaults = {
            "model": {"primary": "chaos/first", "fallbacks": ["chaos/second"]},
            "timeoutSeconds": TURN_SECONDS,
            "outageSeconds": self.outage_seconds,
            "maxConcurrent": self.max_concurrent,
            "compaction": compaction,
        }
        reset = {"reset": {"mode": "daily"}} if self.resets_daily else {}
        lock = {"acquireTimeoutMs": ACQUIRE_MS, "staleMs": STALE_MS, "maxHoldMs": self.max_hold_ms}
        return {
            "agents": {"defaults": defaults},
            "session": {"writeLock": lock, **reset},
            "messages": {"queue": {"mode": self.queue_mode, "cap": self.queue_cap}},
        }


class Node:
    """A place where a runtime runs, and is started again whenever it stops."""

    def __init__(self, simulation: Simulation, verdict: Verdict) -> None:
        self._simulation, self._verdict = simulation, verdict
        self.renew()

    def renew(self) -> None:
        """Make the process for its next runtime."""
        self.disk = SimulatedDisk(self._simulation)
        self.process = self.disk.process
        self.scope, self.stop = trio.CancelScope(), trio.Event()
        """Cancel the one for a Ctrl-C, and set the other for a clean stop."""

    @property
    def is_up(self) -> bool:
        """While a dead runtime unwinds, nothing that it says reaches anyone."""
        return self.process.alive

    @property
    def is_steady(self) -> bool:
        """Whether it is up, and not about to stop."""
        return self.is_up and not (self.stop.is_set() or self.scope.cancel_called)

    def require(self, promise: Promise, holds: object, otherwise: str) -> None:
        """Check something that the runtime said or did."""
        if self.is_up:
            self._verdict.require(promise, holds, otherwise)


current_node = ContextVar[Node]("current_node")
"""The node whose runtime or client this task is."""


class Stage:
    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        self.simulation, self.settings = simulation, settings
        self.random, self.files = simulation.random, simulation.files
        self.ledger = Ledger(
            trio.current_time,
            nodes=settings.nodes,
            resets_daily=settings.resets_daily,
            outage_seconds=settings.outage_seconds,
            wait_seconds=settings.wait_seconds,
        )
        self.verdict = Verdict()
        self.witness = Witness(self.ledger, self.verdict, self.durable_transcripts)
        self.nodes = [Node(simulation, self.verdict) for _ in range(settings.nodes)]
        self.asked_entries = defaultdict[str, dict[str, str]](dict)
        """By session, the tag of each message entry that a client has seen, by its id."""
        self.leaves = defaultdict[str, list[str]](list)
        """For each session, the entries that clients have navigated away from."""
        self.is_calm = False
        """No more faults are injected."""
        self.is_starting = True

    def durable_transcripts(self) -> Mapping[str, bytes]:
        """What no crash could take of each transcript, by its path."""
        files = self.files.in_folder(SESSIONS, durable=True)
        return {path: data for path, data in files.items() if is_transcript(path)}

    def stored(self, *, durable: bool = False) -> Mapping[str, bytes]:
        """Everything that is stored, by path."""
        return self.files.under(STATE_DIR, durable=durable)

    def outage_of(self, model: str) -> Call | None:
        """The outage that this model is in. Its `result` is the kind of error that calls get."""
        now = trio.current_time()
        outages = self.ledger.find(EVERY_SESSION, "outage")
        return next(
            (o for o in outages if o.value in (model, BOTH_MODELS) and now < o.ends_seconds), None
        )

    def strikes(self, fault: str, session: str, seconds: float = 0) -> bool:
        """Whether to inject `fault` now. Its effect lasts for up to `seconds`."""
        rate = 0 if self.is_calm else self.settings.rates.get(fault, 0)
        if hits := bool(rate) and self.random.random() < rate:
            self.ledger.fault(fault, session, seconds=seconds)
        return hits
