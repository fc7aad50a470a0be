"""What is kept of a run, from before it is acknowledged until a day after it ends."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.runs.settings import Output, Settings
from turnkeeper.runs.work import Message, Retry, Work, asks_for_a_reply, is_colleagues_reply
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.messages import (
    OWN_PROVIDER,
    SAID,
    Block,
    Document,
    Image,
    Sender,
    Text,
    Usage,
)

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
    output_type: str | None = None
    """Set if `text` is a typed answer, as checked JSON: the name of its type, or `json`."""
    waits: tuple[str, ...] = ()
    """The ids of the waits that the run's tool calls opened."""


class ParentRun(msgspec.Struct, frozen=True, omit_defaults=True):
    """A run that has given a task to a sub-agent."""

    session_key: str
    run_id: str
    route: Inbound | None = None


class Request(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A message with all of its options, for `Session.submit`.

    Most are those of `Session.send`. `model`, `thinking_level` and `extra_instructions` hold for
    this run alone, and `timeout_seconds` includes any time that it is parked.
    """

    text: str
    images: tuple[Image, ...] = ()
    files: tuple[Image | Document, ...] = ()
    sender: Sender | None = None
    metadata: dict[str, Any] | None = None
    route: Inbound | None = None
    origin: Origin = "person"
    respond: bool = True
    model: str | None = None
    thinking_level: str | None = None
    extra_instructions: str | None = None
    settings: Settings | None = None
    timeout_seconds: float | None = None
    resume_session_id: str | None = None
    """A reconnecting UI names the session that it shows, and this send does not expire it."""
    traceparent: str | None = None
    """The span that the run's own goes under. By default it is the sender's current one."""
    parents: tuple[ParentRun, ...] = ()
    """For a sub-agent's task, the runs above it, from the chat's down to the one that asked."""

    @property
    def came_from(self) -> Inbound | None:
        """The route of the chat that the work is for. A sub-agent has no `route` of its own."""
        return self.parents[0].route if self.parents else self.route

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The message's content."""
        return (*([Text(self.text)] if self.text else ()), *self.images, *self.files)

    def with_content(self, text: str, attachments: Sequence[Block]) -> "Request":
        """The same request, with another message."""
        files = tuple(each for each in attachments if isinstance(each, Image | Document))
        return replace(self, text=text, images=(), files=files)

    @property
    def output(self) -> Output | None:
        """What the answer must be, if it is typed."""
        return self.settings.output if self.settings else None

    def without_content(self) -> "Request":
        """Who asked, and with what options, for a later run that brings no message of its own."""
        return replace(self, text="", images=(), files=(), parents=())


class ReplyTo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a delivery needs of a routed request."""

    route: Inbound
    origin: Origin = "person"
    metadata: dict[str, Any] | None = None
    said_by: Sender | None = None
    """The colleague who wrote the reply."""


class FailedTurn(msgspec.Struct, frozen=True):
    """What a retry needs. Every run that the failed turn had to answer holds the same one."""

    request: Request
    """That of the turn's leader, without its content."""
    message_id: str
    """The entry of the turn's last message."""
    retry_id: str
    """The retry's run id, fixed here so that asking twice gives one run."""


class Outage(msgspec.Struct, frozen=True):
    """Why a run was parked."""

    models: tuple[str, ...]
    """The `provider/model` of each that is out."""
    kind: str
    reason: str


class RunRecord(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A run as storage keeps it. The stored field names are a format."""

    session_key: str
    run_id: str
    """The idempotency key."""
    fingerprint: str
    """Tells a repeat of this message from another message under the same key."""
    entry_id: str
    """Fixed before the run starts, so that recovery finds its entry or appends it, never both."""
    accepted_at: int
    work: Work = Message()
    request: Request | None = None
    """What a person or a job sent, if one did.

    A record that has an outcome keeps this only until its message is durably in the transcript.
    Storage counts a run as finished once it has an outcome and no request.
    """
    reply_to: ReplyTo | None = None
    """Saving a record that has both this and an outcome makes a delivery."""
    outcome: Outcome | None = None
    failed_turn: FailedTurn | None = None
    awaited_by: Row | None = msgspec.field(default=None, name="owed_to")
    """The transcript that the message must reach, even if the session's row is deleted by hand."""
    needs_code: bool = False
    """Its runtime had tools, instructions, models or agents from code. One with none leaves it."""
    interruptions: int = 0
    """How many crashes the run was at the head of its queue for."""
    parked_by: Outage | None = None
    """Set while the run is parked. A crash is then not counted against it."""
    after_clean_stop: bool = False
    """The runtime stopped in good order, so the next start counts no interruption."""
    isolated: bool = msgspec.field(default=False, name="alone")
    """The run was resumed with nothing else running, so another crash is its own doing."""
    given_up: str | None = None
    """Why it will not be run again. If its reply was stored, that is still its outcome."""


def new_record(
    key: str,
    work: Work,
    request: Request | None,
    *,
    run_id: str,
    entry_id: str,
    now_ms: int,
    needs_code: bool = False,
) -> RunRecord:
    """The record of a run that is about to be accepted."""
    reply_to, asked = None, request and _asked(request)
    if request and is_colleagues_reply(work):
        asked = ("said", asked)
        reply_to = ReplyTo(request.route, said_by=request.sender) if request.route else None
    elif request and request.respond and request.route:
        reply_to = ReplyTo(request.route, request.origin, request.metadata)
    return RunRecord(
        session_key=key,
        run_id=run_id,
        fingerprint=fingerprint_of(asked),
        entry_id=entry_id,
        accepted_at=now_ms,
        work=work,
        request=request,
        needs_code=needs_code,
        reply_to=reply_to,
    )


def unanswered(record: RunRecord) -> RunRecord:
    """`record`, of a message that came to a paused session. It is stored, and never answered."""
    request = record.request
    if not (isinstance(record.work, Message) and request and request.respond):
        return record
    return replace(record, request=replace(request, respond=False), reply_to=None)


def fingerprint_of(asked: object) -> str:
    """A short digest of what a caller asked for."""
    return hashlib.blake2b(jsontext.encode(asked), digest_size=12).hexdigest()


def _asked(request: Request) -> tuple[object, ...]:
    """What makes two messages the same. Stored fingerprints of plain ones must stay valid."""
    plain = (request.text, request.images + request.files, request.sender and request.sender.id)
    return (*plain, request.output.schema) if request.output else plain


def failed_turn_of(leader: RunRecord, last: RunRecord) -> FailedTurn | None:
    """What a retry needs of a turn for the runs from `leader` to `last`, if it can have one."""
    work, request = leader.work, leader.request
    if not (request and request.respond and asks_for_a_reply(work)):
        return None
    message_id = work.message_id if isinstance(work, Retry) else last.entry_id
    return FailedTurn(request.without_content(), message_id, f"retry:{leader.entry_id}")


def said_outcome(record: RunRecord, text: str, ended: Outcome) -> Outcome:
    """The outcome of a colleague's reply, in place of however its run `ended`.

    The message reaches the transcript even after an abort or an error, so it is delivered too.
    """
    return Outcome(
        "reply",
        text,
        message_id=record.entry_id,
        model=f"{OWN_PROVIDER}/{SAID}",
        stop_reason="stop",
        started_at=ended.started_at,
        ended_at=ended.ended_at,
    )
