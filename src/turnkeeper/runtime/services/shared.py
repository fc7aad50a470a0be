"""What all the sessions of one runtime share."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec

from turnkeeper.clock import Clock
from turnkeeper.compaction.finished import UnfinishedSummaries
from turnkeeper.config.schema import Config
from turnkeeper.models.catalog import Catalog
from turnkeeper.plugins.registry import Plugins
from turnkeeper.runtime.services.alarms import Alarms
from turnkeeper.runtime.services.events import Events
from turnkeeper.runtime.services.outages import Outages
from turnkeeper.runtime.services.quarantine import Quarantine
from turnkeeper.runtime.services.quotas import Quotas
from turnkeeper.runtime.services.slots import Slots
from turnkeeper.runtime.services.statistics import Statistics
from turnkeeper.storage.interface import Storage
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.toolbox import Toolbox

Instructions = str | Callable[[ToolContext], str | Awaitable[str]]
"""A system prompt, or a function that makes one for each run."""


class Services(msgspec.Struct, kw_only=True):
    config: Config
    clock: Clock
    storage: Storage
    catalog: Catalog
    plugins: Plugins
    tools: Toolbox
    instructions: Instructions | None
    has_code: bool
    """Whether the program gave tools, instructions, models or agents."""
    slots: Slots
    quotas: Quotas
    outages: Outages
    events: Events
    quarantine: Quarantine = msgspec.field(default_factory=Quarantine)
    alarms: Alarms = msgspec.field(default_factory=Alarms)
    statistics: Statistics = msgspec.field(default_factory=Statistics)
    unfinished_summaries: UnfinishedSummaries = msgspec.field(default_factory=UnfinishedSummaries)
    started_at: int = 0
    stopping: bool = False
    workspaces: dict[str, tuple[float, Mapping[str, str]]] = msgspec.field(default_factory=dict)
    """Each agent's prompt files, and until when they count as fresh."""
