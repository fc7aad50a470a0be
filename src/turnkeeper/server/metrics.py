"""`/metrics`. This module is imported at the first scrape, since prometheus-client is slow to."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import trio
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from turnkeeper import __version__
from turnkeeper.errors import TurnkeeperError
from turnkeeper.methods.hub import Hub
from turnkeeper.runtime.services.statistics import Durations, Statistics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def exposition(hub: Hub) -> bytes:
    """While the database is away there is no count of sessions, and all else is given."""
    storage, sessions = hub.runtime.storage, None
    with suppress(TurnkeeperError):
        if storage.ownership.is_reachable:
            sessions = sum((await storage.row_counts()).values())
    return generate_latest(_Collector(hub, sessions))


class _Collector:
    def __init__(self, hub: Hub, sessions: int | None) -> None:
        self._hub, self._sessions = hub, sessions

    def collect(self) -> Iterator[Metric]:
        yield from _counters(self._hub.runtime.statistics)
        yield from _histograms(self._hub.runtime.statistics)
        if self._sessions is not None:
            yield GaugeMetricFamily("turnkeeper_sessions", "Sessions in the store.", self._sessions)
        yield from _gauges(self._hub)
        yield from ProcessCollector(registry=None).collect()


def _counters(counted: Statistics) -> Iterator[Metric]:
    errors = {(kind,): count for kind, count in counted.errors.items()}
    yield _counter("runs", "Runs that ended.", counted.runs.items(), "origin", "status")
    yield _counter("run_errors", "Runs that ended in an error.", errors.items(), "kind")
    yield _counter("tokens", "Tokens of model calls.", counted.tokens.items(), "model", "type")
    yield _counter("tool_calls", "Tools that ran.", counted.tool_calls.items(), "tool", "result")
    yield _counter("compactions", "Compactions.", counted.compactions.items(), "reason", "result")
    yield _counter("fallbacks", "Models given up on.", counted.fallbacks.items(), "model", "kind")


def _histograms(counted: Statistics) -> Iterator[Metric]:
    yield _histogram("turn", "From a turn's start to its outcome.", counted.turns)
    yield _histogram("queue_wait", "From a message's arrival to its turn.", counted.queue_waits)
    yield _histogram("lock_wait", "Waits for a write lock that was taken.", counted.lock_waits)
    yield _histogram("transcript_sync", "Durable appends to transcripts.", counted.transcript_syncs)
    yield _histogram("commit", "Durable commits of outcomes.", counted.commits)
    yield _histogram("loop_lag", "How late the event loop ran a timer.", counted.loop_lag)
    tools = HistogramMetricFamily("turnkeeper_tool_seconds", "How long tools ran.", labels=["tool"])
    for name, durations in counted.tool_seconds.items():
        tools.add_metric([name], _buckets(durations), durations.total_seconds)
    yield tools


def _gauges(hub: Hub) -> Iterator[Metric]:
    now = hub.runtime.activity(0)
    for name, meaning, value in (
        ("actors", "Sessions that have an actor.", now.actors),
        ("busy_actors", "Actors that have work.", now.busy),
        ("active_turns", "Turns under way.", now.turns),
        ("turn_slots", "How many turns may run at once.", now.turn_slots),
        ("queue_depth", "Acknowledged messages whose turn has not begun.", now.queued),
        ("parked_runs", "Runs that wait for a model that is out.", now.parked),
        ("locks_held", "Write locks that this process holds.", now.locks_held),
        ("lock_waiters", "Sessions that wait for a write lock.", now.lock_waiters),
        ("connections", "WebSocket clients.", len(hub.audience.callers)),
        ("tasks", "Tasks on the event loop.", trio.lowlevel.current_statistics().tasks_living),
    ):
        yield GaugeMetricFamily(f"turnkeeper_{name}", meaning, value)
    up = GaugeMetricFamily("turnkeeper_model_up", "0 while a model is out.", labels=["model"])
    for status in now.models:
        up.add_metric([status.model], not status.is_out)
    yield up
    build = GaugeMetricFamily("turnkeeper_build_info", "Always 1.", labels=["version"])
    build.add_metric([__version__], 1)
    yield build


def _counter(
    name: str, meaning: str, counts: Iterable[tuple[Sequence[str], int]], *labels: str
) -> Metric:
    family = CounterMetricFamily(f"turnkeeper_{name}", meaning, labels=labels)
    for values, count in counts:
        family.add_metric(values, count)
    return family


def _buckets(durations: Durations) -> list[tuple[str, float]]:
    bounds = [*(str(float(bound)) for bound in durations.bounds), "+Inf"]
    return list(zip(bounds, accumulate(durations.counts), strict=True))


def _histogram(name: str, meaning: str, durations: Durations) -> Metric:
    return HistogramMetricFamily(
        f"turnkeeper_{name}_seconds", meaning, _buckets(durations), durations.total_seconds
    )
