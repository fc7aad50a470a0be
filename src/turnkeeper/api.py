"""The public names. Import them from `turnkeeper` itself."""

from turnkeeper.compaction.job import Summary
from turnkeeper.compaction.plugins import (
    CancelCompaction,
    CompactionRequest,
    CompactionResult,
    Plugins,
)
from turnkeeper.errors import (
    CompactionError,
    ConfigError,
    InvalidRequestError,
    ModelError,
    RunAbortedError,
    RunFailedError,
    SessionBusyError,
    StorageError,
    TranscriptRetiredError,
    TurnkeeperError,
    UnavailableError,
)
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.runtime import events
from turnkeeper.runtime.info import SessionInfo
from turnkeeper.runtime.opening import open_runtime
from turnkeeper.runtime.run import Reply, Run
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.session import Session
from turnkeeper.sessions.listing import Query
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.deliveries import Delivery
from turnkeeper.storage.files.writer import lock_transcript
from turnkeeper.storage.runs import Outcome, Request
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import Image, Sender, Text, Usage
from turnkeeper.turn.tools import ToolContext, tool

__all__ = [
    "CancelCompaction",
    "CompactionError",
    "CompactionRequest",
    "CompactionResult",
    "Completion",
    "ConfigError",
    "Delivery",
    "Entry",
    "Image",
    "Inbound",
    "InvalidRequestError",
    "Model",
    "ModelError",
    "ModelInfo",
    "ModelRequest",
    "Outcome",
    "Plugins",
    "Query",
    "Reply",
    "Request",
    "Row",
    "Run",
    "RunAbortedError",
    "RunFailedError",
    "Runtime",
    "Sender",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "StorageError",
    "Summary",
    "Text",
    "ToolContext",
    "TranscriptRetiredError",
    "TurnkeeperError",
    "UnavailableError",
    "Usage",
    "events",
    "lock_transcript",
    "open_runtime",
    "tool",
]
