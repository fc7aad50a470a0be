"""Every error that Turnkeeper raises on purpose. Each message names the cause.

TurnkeeperError
├── ConfigError
├── InvalidRequestError        the caller's fault; asking again will not help
├── UnavailableError           nobody's fault; ask again later
│   ├── SessionBusyError
│   ├── QuotaError
│   └── WritesRefusedError
│       └── DiskFullError
├── StorageError
│   ├── StateDirInUseError
│   ├── CorruptStoreError
│   └── TranscriptRetiredError
├── ModelError
├── CompactionError
├── ToolError                  raised by your tools
└── RunFailedError
    └── RunAbortedError
"""

from typing import Any, ClassVar, Literal

ModelFault = Literal[
    "overflow",
    "rate_limit",
    "overloaded",
    "server_error",
    "timeout",
    "unreachable",
    "auth",
    "billing",
    "model_not_found",
    "bad_request",
    "empty_reply",
    "refused",
]


class TurnkeeperError(Exception):
    """The base of every error here. `kind` is a short name for programs, beside the message."""

    kind: str = "internal"
    retryable: ClassVar[bool] = False


class ConfigError(TurnkeeperError):
    """A setting is wrong or missing."""

    kind = "config"


class InvalidRequestError(TurnkeeperError):
    """The request was refused, and changed nothing."""

    kind = "invalid_request"


class UnavailableError(TurnkeeperError):
    """The request cannot be served now, and changed nothing."""

    kind = "unavailable"
    retryable = True


class SessionBusyError(UnavailableError):
    """Another writer holds the transcript's lock."""

    kind = "busy"

    def __init__(self, message: str, holder_pid: int | None) -> None:
        super().__init__(message)
        self.holder_pid = holder_pid


class QuotaError(UnavailableError):
    """A person has asked for more than their share. The message is written for them to read.

    Attributes:
        quota: The setting that was reached, such as `messagesPerMinute`.
        retry_after_seconds: How long to wait before asking again.
    """

    kind = "quota"

    def __init__(self, quota: str, message: str, retry_after_seconds: float) -> None:
        super().__init__(message)
        self.quota, self.retry_after_seconds = quota, retry_after_seconds


class WritesRefusedError(UnavailableError):
    """Storage takes no writes for now. Accepted runs wait until it does."""


class DiskFullError(WritesRefusedError):
    """A write was refused for lack of space."""

    kind = "disk_full"


class StorageError(TurnkeeperError):
    """The state directory cannot be read or written."""

    kind = "storage"


class StateDirInUseError(StorageError):
    """Another runtime, or OpenClaw's gateway, is using the state directory."""


class CorruptStoreError(StorageError):
    """A `sessions.json` or the journal is damaged. It is left as it is, for `doctor --fix`."""


class TranscriptRetiredError(StorageError):
    """The session has moved on to another transcript."""


class ModelError(TurnkeeperError):
    """A model call failed. A model of your own raises this.

    Args:
        kind: What went wrong. It decides between a retry, a fallback and a compaction.
        message: The cause, for operators.
        retry_after_seconds: How long the provider asked to be left alone.
        waiting_helps: With `False`, the same request is not tried again.
        attempted_tokens: For an overflow, the size of the request by the provider's count.
        limit_tokens: For an overflow, the window that the provider named.
        input_tokens: The prompt's part of `attempted_tokens`, if the provider gave it.
        output_tokens: The part that was asked for as output, likewise.
        filtered: Whether a content filter, or the model itself, refused what the messages say.
    """

    kind: ModelFault

    def __init__(
        self,
        kind: ModelFault,
        message: str,
        *,
        retry_after_seconds: float | None = None,
        waiting_helps: bool = True,
        attempted_tokens: int | None = None,
        limit_tokens: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        filtered: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after_seconds = retry_after_seconds
        self.waiting_helps = waiting_helps
        self.attempted_tokens = attempted_tokens
        self.limit_tokens = limit_tokens
        self.input_tokens = input_tokens
        self.output_tokens = output_tokens
        self.usage: Any = None
        """The call's `Usage`, if the provider billed an answer that was of no use."""
        self.filtered = filtered
        """Whether a content filter, or the model itself, refused what the messages say."""


class CompactionError(TurnkeeperError):
    """No summary was stored, and the context is as it was."""

    kind = "compaction"


class ToolError(TurnkeeperError):
    """Raise this in a tool to tell the model why the call failed. It is shown as written."""

    kind = "tool"


class RunFailedError(TurnkeeperError):
    """A run ended without a reply. `kind` is that of the error which ended it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class RunAbortedError(RunFailedError):
    """A run was stopped by an abort or a reset."""

    def __init__(self, message: str = "The run was aborted.") -> None:
        super().__init__("aborted", message)
