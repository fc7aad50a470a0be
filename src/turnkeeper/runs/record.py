"""What is kept of a run, from before it is acknowledged until a day after it ends."""

from typing import Any, Literal

import msgspec

from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.messages import Image, Sender, Usage

IDEMPOTENCY_MS = 24 * 3600 * 1000

Origin = Literal["person", "cron", "heartbeat", "system"]
"""Only a person's message keeps a session fresh. A system one is context that people do not see."""


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a run ended."""

    status: Literal["reply", "silence", "error", "aborted"]
    text: str = ""
    """The reply, the error's message, or what had been streamed before the abort."""
    error_kind: str | None = None
    message_id: str | None = None
    """The transcript entry that holds the reply."""
    model: str | None = None
    """The `provider/model` that answered; `None` for a command."""
    stop_reason: str | None = None
    """Why the model stopped. Only `stop` means that a reply is whole."""
    usage: Usage | None = None
    """Summed over the run's model calls."""
    answered_by: str | None = None
    """The run whose reply covers this message too."""
    stopped: tuple[str, ...] | None = None
    """The runs that a `/stop` aborted."""
    started_at: int | None = None
    ended_at: int = 0
    left_out: tuple[str, ...] = ()
    """What the provider refused, so that the model answered without it."""


class Request(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What a caller asked for."""

    text: str
    images: tuple[Image, ...] = ()
    sender: Sender | None = None
    metadata: dict[str, Any] | None = None
    route: Inbound | None = None
    origin: Origin = "person"
    respond: bool = True
    model: str | None = None
    thinking_level: str | None = None
    extra_instructions: str | None = None
    timeout_seconds: float | None = None
    resume_session_id: str | None = None
    """A reconnecting UI names the session that it shows, and this send does not expire it."""


class ReplyTo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a delivery needs of a routed request."""

    route: Inbound
    origin: Origin = "person"
    metadata: dict[str, Any] | None = None


class RunRecord(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    session_key: str
    run_id: str
    """The idempotency key."""
    fingerprint: str
    """Tells a repeat of this message from another message under the same key."""
    entry_id: str
    """Fixed before the run starts, so that recovery finds its entry or appends it, never both."""
    accepted_at: int
    kind: Literal["message", "compact", "command", "abort"] = "message"
    argument: str | None = None
    """What a compaction should dwell on, or the one run that an abort is for."""
    request: Request | None = None
    """`None` once there is nothing left to do: the run has ended and its message is stored."""
    reply_to: ReplyTo | None = None
    outcome: Outcome | None = None
    owed_to: Row | None = None
    """The transcript that awaits its message, even if the row is deleted by hand."""
    interruptions: int = 0
    given_up: str | None = None
    """Why it will not be run again. If its reply was stored, that is still its outcome."""
    alone: bool = False
    """It was resumed with nothing else running, so another crash is its own doing."""
