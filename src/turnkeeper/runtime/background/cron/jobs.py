"""What a job is. Encoded, these are OpenClaw's shapes; a field that we cannot honour is refused."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType

from turnkeeper.runtime.background.cron.schedule import Kind, Schedule

Name = Annotated[str, msgspec.Meta(max_length=512, pattern=r"\S")]
WakeMode = Literal["now", "next-heartbeat"]
DeliveryMode = Literal["none", "announce"]
RunStatus = Literal["ok", "error", "skipped"]
DeliveryStatus = Literal["not-requested", "not-delivered", "unknown", "delivered"]
"""A reply that was queued for a channel adapter is `unknown`: the log does not follow it."""


class Shape(
    msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    pass


class SystemEvent(Kind, frozen=True, tag="systemEvent"):
    """Context for the main session, which people do not see."""

    text: str


class AgentTurn(Kind, frozen=True, tag="agentTurn"):
    """A payload that sends the agent a `message`, with an optional model and time-out."""

    message: str
    model: Name | None = None
    thinking: str | None = None
    timeout_seconds: Annotated[float, msgspec.Meta(ge=0, le=2**31)] | None = None
    light_context: bool | None = None
    """Accepted and unused."""


class Delivery(Shape, frozen=True):
    """Where replies go. What is left out is taken from the session's last route."""

    mode: DeliveryMode
    channel: Name | None = None
    to: Name | None = None
    account_id: Name | None = None
    thread_id: Name | int | None = None
    best_effort: bool | None = None
    """Accepted and unused: a run never fails for its delivery."""


class NewJob(Shape, frozen=True, kw_only=True):
    """What `Cron.add` takes: a name, when the job runs, and what it then does."""

    name: Name
    schedule: Schedule
    payload: SystemEvent | AgentTurn
    session_target: str | None = None
    """`main` for a system event; else `isolated` (the default), `current` or `session:<key>`."""
    wake_mode: WakeMode = "now"
    """Whether the agent takes a turn on a system event at once."""
    delivery: Delivery | None = None
    enabled: bool = True
    delete_after_run: bool | None = None
    """Whether an `at` job goes once it has succeeded. By default it does."""
    description: Annotated[str, msgspec.Meta(max_length=16_000)] | None = None
    agent_id: Name | None = None
    session_key: str | None = None
    """The session that the job is for: what `current` means, and whose last route is used."""


class JobState(Shape, frozen=True):
    next_run_at_ms: int | None = None
    running_at_ms: int | None = None
    last_run_at_ms: int | None = None
    last_run_status: RunStatus | None = None
    last_status: RunStatus | None = None
    """An older name of `last_run_status`."""
    last_error: str | None = None
    last_duration_ms: int | None = None
    last_delivery_status: DeliveryStatus | None = None
    last_failure_notification_delivery_status: DeliveryStatus | None = None
    consecutive_errors: int | None = None
    consecutive_skipped: int | None = None


class Job(Shape, frozen=True, kw_only=True):
    """A stored job: the fields of `NewJob`, with its id and how its last run went."""

    id: str
    name: str
    enabled: bool
    created_at_ms: int
    updated_at_ms: int
    schedule: Schedule
    session_target: str
    wake_mode: WakeMode
    payload: SystemEvent | AgentTurn
    state: JobState
    delivery: Delivery | None = None
    delete_after_run: bool | None = None
    description: str | None = None
    agent_id: str | None = None
    session_key: str | None = None
    # Clients read these here as well as in `state`.
    next_run_at_ms: int | None = None
    last_run_at_ms: int | None = None
    last_run_status: RunStatus | None = None
    last_delivery_status: DeliveryStatus | None = None
    last_failure_notification_delivery_status: DeliveryStatus | None = None


class PayloadPatch(Shape, frozen=True):
    """Another `kind` replaces the payload; the same one is laid over it."""

    kind: Literal["systemEvent", "agentTurn"]
    text: str | UnsetType = UNSET
    message: str | UnsetType = UNSET
    model: str | UnsetType | None = UNSET
    thinking: str | UnsetType | None = UNSET
    timeout_seconds: float | UnsetType | None = UNSET
    light_context: bool | UnsetType | None = UNSET


class DeliveryPatch(Shape, frozen=True):
    """The fields of a job's `Delivery` to change. `None` clears one."""

    mode: DeliveryMode | UnsetType = UNSET
    channel: str | UnsetType | None = UNSET
    to: str | UnsetType | None = UNSET
    account_id: str | UnsetType | None = UNSET
    thread_id: str | int | UnsetType | None = UNSET
    best_effort: bool | UnsetType | None = UNSET


class JobPatch(Shape, frozen=True, kw_only=True):
    """The fields of a job to change. `None` clears one."""

    name: str | UnsetType = UNSET
    schedule: Schedule | UnsetType = UNSET
    payload: PayloadPatch | UnsetType = UNSET
    session_target: str | UnsetType = UNSET
    wake_mode: WakeMode | UnsetType = UNSET
    delivery: DeliveryPatch | UnsetType | None = UNSET
    enabled: bool | UnsetType = UNSET
    delete_after_run: bool | UnsetType = UNSET
    description: str | UnsetType | None = UNSET
    agent_id: str | UnsetType | None = UNSET
    session_key: str | UnsetType | None = UNSET
