"""What all the players of one trial share."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import trio

from turnkeeper.testing.chaos.checker.ledger import Ledger
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.chaos.checker.witness import Witness
from turnkeeper.testing.machine import Process
from turnkeeper.testing.simulation import STATE_DIR, Simulation

STORE = f"{STATE_DIR}/agents/main/sessions/sessions.json"
ACQUIRE_MS = 5500  # Like the default, it outlasts the grace of a lock file that a crash has torn.
STALE_MS = 7000


class InjectedError(Exception):
    """Stands for a bug."""


@dataclass(frozen=True)
class Settings:
    queue_mode: str = "followup"
    queue_cap: int = 100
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
            "timeoutSeconds": 40,
            "maxConcurrent": self.max_concurrent,
            "compaction": compaction,
        }
        lock = {"acquireTimeoutMs": ACQUIRE_MS, "staleMs": STALE_MS, "maxHoldMs": self.max_hold_ms}
        return {
            "agents": {"defaults": defaults},
            "session": {"writeLock": lock},
            "messages": {"queue": {"mode": self.queue_mode, "cap": self.queue_cap}},
        }


class Stage:
    def __init__(self, simulation: Simulation, settings: Settings) -> None:
        self.simulation, self.settings = simulation, settings
        self.random, self.files = simulation.random, simulation.files
        self.ledger, self.verdict = Ledger(trio.current_time), Verdict()
        self.witness = Witness(
            self.ledger, self.verdict, self.files, simulation.clock.now_ms, STALE_MS
        )
        self.leaves = defaultdict[str, list[str]](list)
        """For each session, the entries that clients have navigated away from."""
        self.is_calm = False
        """No more faults are injected."""
        self.is_starting = True

    @property
    def process(self) -> Process:
        assert self.simulation.process is not None
        return self.simulation.process

    @property
    def is_up(self) -> bool:
        """While a dead runtime unwinds, nothing that it says reaches anyone."""
        return self.process.alive

    def require(self, promise: Promise, holds: object, otherwise: str) -> None:
        """Check something that the runtime said or did."""
        if self.is_up:
            self.verdict.require(promise, holds, otherwise)

    def strikes(self, fault: str, session: str) -> bool:
        """Whether to inject `fault` now."""
        rate = 0 if self.is_calm else self.settings.rates.get(fault, 0)
        if hits := bool(rate) and self.random.random() < rate:
            self.ledger.fault(fault, session)
        return hits
