"""What a runtime counts as it works. Plain numbers, so that counting costs a turn nothing much."""

from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

import trio

from turnkeeper.errors import SessionBusyError
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.transcript.messages import Usage

QUICK_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
SLOW_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
MAX_TOOL_NAMES = 500
"""A program may make tools for each customer, and every name is a series in Prometheus."""

_LAG_EVERY_SECONDS = 0.25


class Durations:
    """A histogram. `counts[n]` took at most `bounds[n]` seconds, and the last count took more."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts = bounds, [0] * (len(bounds) + 1)
        self.total_seconds = self.last_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.last_seconds = seconds = max(seconds, 0)  # The wall clock can be set back.
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total_seconds += seconds

    def add_since(self, started: float) -> None:
        self.add(trio.current_time() - started)


class Blocked(NamedTuple):
    """A session that waits for a write lock."""

    since: float
    holder_pid: int | None


class Statistics:
    """Since this runtime started, and of its own work only. Nothing grows with the sessions."""

    def __init__(self) -> None:
        self.runs = Counter[tuple[str, str]]()
        """By origin and status."""
        self.errors = Counter[str]()
        self.tokens = Counter[tuple[str, str]]()
        """By model and type."""
        self.compactions = Counter[tuple[str, str]]()
        """By reason, and `ok` or `failed`."""
        self.fallbacks = Counter[tuple[str, str]]()
        """By the model that failed, and the kind of its error."""
        self.tool_calls = Counter[tuple[str, str]]()
        """By tool, and `ok`, `error` or `cancelled`."""
        self.tool_seconds = defaultdict[str, Durations](lambda: Durations(SLOW_SECONDS))
        self.queue_waits, self.turns = Durations(SLOW_SECONDS), Durations(SLOW_SECONDS)
        self.lock_waits, self.loop_lag = Durations(SLOW_SECONDS), Durations(QUICK_SECONDS)
        self.transcript_syncs, self.commits = Durations(QUICK_SECONDS), Durations(QUICK_SECONDS)
        self.blocked: dict[str, Blocked] = {}

    def count_run(self, record: RunRecord, origin: str, outcome: Outcome) -> None:
        self.runs[origin, outcome.status] += 1
        if outcome.status == "error":
            self.errors[outcome.error_kind or "unknown"] += 1
        if outcome.answered_by:  # Its turn is counted with the run that led it.
            return
        if outcome.started_at is not None:
            self.queue_waits.add((outcome.started_at - record.accepted_at) / 1000)
            self.turns.add((outcome.ended_at - outcome.started_at) / 1000)

    def count_call(self, model: str, usage: Usage) -> None:
        self.tokens[model, "input"] += usage.input
        self.tokens[model, "output"] += usage.output
        self.tokens[model, "cache_read"] += usage.cache_read
        self.tokens[model, "cache_write"] += usage.cache_write

    def count_tool(self, tool: str, ending: str, seconds: float) -> None:
        if tool not in self.tool_seconds and len(self.tool_seconds) >= MAX_TOOL_NAMES:
            tool = "(other)"
        self.tool_calls[tool, ending] += 1
        self.tool_seconds[tool].add(seconds)

    def found_busy(self, key: str, error: SessionBusyError) -> None:
        since = self.blocked[key].since if key in self.blocked else trio.current_time()
        self.blocked[key] = Blocked(since, error.holder_pid)

    def stopped_waiting(self, key: str) -> None:
        if blocked := self.blocked.pop(key, None):
            self.lock_waits.add_since(blocked.since)

    async def watch_loop(self) -> None:
        """Measure how late a timer fires, until cancelled."""
        while True:
            due = trio.current_time() + _LAG_EVERY_SECONDS
            await trio.sleep_until(due)
            self.loop_lag.add_since(due)
