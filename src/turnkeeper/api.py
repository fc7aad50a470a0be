"""The public names. Import them from `turnkeeper` itself."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnkeeper import cron, events
from turnkeeper.bridge.app import App
from turnkeeper.bridge.openers import lock_transcript, open_runtime
from turnkeeper.compaction.job import Summary
from turnkeeper.errors import (
    CompactionError,
    ConfigError,
    InvalidRequestError,
    ModelError,
    QuotaError,
    RunAbortedError,
    RunFailedError,
    SessionBusyError,
    StorageError,
    ToolError,
    TranscriptRetiredError,
    TurnkeeperError,
    UnavailableError,
)
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest
from turnkeeper.plugins.registry import (
    CancelCompaction,
    CompactionRequest,
    CompactionResult,
    ModelCall,
    ModelCallResult,
    Plugins,
    RefuseCall,
    ToolUse,
    ToolUseResult,
)
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runs.settings import Settings
from turnkeeper.runs.usage import Spend, UsageReport
from turnkeeper.runs.waits import Wait
from turnkeeper.runtime.handles.deliveries import Deliveries
from turnkeeper.runtime.handles.info import SearchResults, SessionHit, SessionInfo
from turnkeeper.runtime.handles.run import Reply, Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.handles.waits import Waits
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.sessions.listing import Query
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.sql.deliveries import Delivery
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.function import tool
from turnkeeper.tools.subagent import subagent
from turnkeeper.tools.tool import Tool
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import Past
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Document,
    Image,
    Sender,
    Text,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)

if TYPE_CHECKING:
    from turnkeeper import blocking
    from turnkeeper.bridge.asgi import asgi_app
    from turnkeeper.bridge.sockets import Gateway, connect, open_gateway
else:

    def __getattr__(name: str) -> object:
        """These load on first use: WebSockets would add a third to every program's import."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "asgi" if name == "asgi_app" else "sockets"
        return getattr(import_module(f"turnkeeper.bridge.{module}"), name)


__all__ = [
    "App",
    "AssistantMessage",
    "CancelCompaction",
    "CompactionError",
    "CompactionRequest",
    "CompactionResult",
    "Completion",
    "ConfigError",
    "Deliveries",
    "Delivery",
    "Document",
    "Entry",
    "Gateway",
    "Image",
    "Inbound",
    "InvalidRequestError",
    "Model",
    "ModelCall",
    "ModelCallResult",
    "ModelError",
    "ModelInfo",
    "ModelRequest",
    "Outcome",
    "Past",
    "Plugins",
    "Query",
    "QuotaError",
    "RefuseCall",
    "Reply",
    "Request",
    "Row",
    "Run",
    "RunAbortedError",
    "RunFailedError",
    "Runtime",
    "SearchResults",
    "Sender",
    "Session",
    "SessionBusyError",
    "SessionHit",
    "SessionInfo",
    "Settings",
    "Spend",
    "StorageError",
    "Summary",
    "Text",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResultMessage",
    "ToolUse",
    "ToolUseResult",
    "TranscriptRetiredError",
    "TurnkeeperError",
    "UnavailableError",
    "Usage",
    "UsageReport",
    "UserMessage",
    "Wait",
    "Waits",
    "asgi_app",
    "blocking",
    "connect",
    "cron",
    "events",
    "lock_transcript",
    "open_gateway",
    "open_runtime",
    "subagent",
    "tool",
]
