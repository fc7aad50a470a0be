"""The frame of a trial of one feature, which has its own players and checks."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from unittest.mock import patch

import trio

from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.chaos.stage import current_node
from turnkeeper.testing.chaos.trial import Report
from turnkeeper.testing.simulation import Simulation, simulate


class FocusedTrial(ABC):
    def __init__(self) -> None:
        self.verdict, self.faults, self.trace = Verdict(), Counter[str](), list[str]()

    @abstractmethod
    async def play(self) -> None:
        """Make the moves, and then the checks."""

    def note(self, line: str) -> None:
        self.trace.append(f"{trio.current_time():8.2f} {line}")


def run_focused(seed: int, make: Callable[[Simulation], FocusedTrial]) -> Report:
    async def main(simulation: Simulation) -> FocusedTrial:
        trial, logger = make(simulation), logging.getLogger("turnkeeper")
        with patch.multiple(logger, handlers=[_Log(trial)], propagate=False):
            await trial.play()
        return trial

    with patch("importlib.metadata.entry_points", lambda **selection: ()):
        trial = simulate(main, seed=seed)
    digest = hashlib.sha256("\n".join(trial.trace).encode()).hexdigest()[:16]
    verdict = trial.verdict
    return Report(
        f"seed {seed}", verdict.violations, trial.faults, verdict.checks, digest, trial.trace
    )


class _Log(logging.Handler):
    """Puts the log in the trace. On a live `Node`, an exception that is logged is a violation."""

    def __init__(self, trial: FocusedTrial) -> None:
        super().__init__()
        self._trial = trial

    def emit(self, record: logging.LogRecord) -> None:
        node, line = current_node.get(None), self.format(record)
        if node is None or node.is_up:
            self._trial.note(line)
        if node:
            node.require(Promise.OWN_TROUBLE, not record.exc_info, line)
