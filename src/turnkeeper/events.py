"""What `runtime.listen` tells a listener."""

from turnkeeper.runtime.services.events import (
    CompactionEnded,
    CompactionStarted,
    EntryStored,
    Event,
    FellBack,
    Notice,
    RowChanged,
    RunEnded,
    RunParked,
    RunResumed,
    RunStarted,
    TextStreamed,
    ToolFinished,
    ToolProgressed,
    ToolStarted,
    WaitChanged,
)

__all__ = [
    "CompactionEnded",
    "CompactionStarted",
    "EntryStored",
    "Event",
    "FellBack",
    "Notice",
    "RowChanged",
    "RunEnded",
    "RunParked",
    "RunResumed",
    "RunStarted",
    "TextStreamed",
    "ToolFinished",
    "ToolProgressed",
    "ToolStarted",
    "WaitChanged",
]
