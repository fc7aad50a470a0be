"""Every workload, and the targets that it runs on. The first line of its docstring is its help."""

from collections.abc import Awaitable, Callable

from tools.bench.embedded import LIBRARIES
from tools.bench.report import OPENCLAWS
from tools.bench.trial import Trial
from tools.bench.workloads import (
    features,
    floods,
    growth,
    neighbours,
    search,
    stored,
    talking,
    transports,
    waits,
)

OURS = ("turnkeeper",)
GATEWAYS = (*OURS, *OPENCLAWS)
TARGETS = (*GATEWAYS, "turnkeeper-http", *LIBRARIES)

WORKLOADS: dict[str, tuple[Callable[[Trial], Awaitable[None]], tuple[str, ...]]] = {
    "realistic": (talking.realistic, (*OURS, "turnkeeper-http", *LIBRARIES)),
    "turns": (talking.turns, (*GATEWAYS, *LIBRARIES)),
    "tls": (talking.tls, OURS),
    "http": (transports.http, OURS),
    "slow-disk": (talking.slow_disk, OURS),
    "streams": (talking.streams, GATEWAYS),
    "crowd": (talking.crowd, OURS),
    "start": (stored.start, GATEWAYS),
    "store": (stored.store, GATEWAYS),
    "history": (stored.history, GATEWAYS),
    "tenfold": (stored.tenfold, OURS),
    "search": (search.search, OURS),
    "neighbours": (neighbours.neighbours, OURS),
    "flood": (floods.flood, OURS),
    "summary": (neighbours.summary, OURS),
    "waits": (waits.waits, OURS),
    "marathon": (growth.marathon, OURS),
    "scaling": (growth.scaling, OURS),
    "features": (features.features, OURS),
}
