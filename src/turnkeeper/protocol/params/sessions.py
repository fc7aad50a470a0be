"""Params of `sessions.*`."""

from typing import Annotated, Literal, cast

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict

from turnkeeper.protocol.attachments import Attachment
from turnkeeper.protocol.messages import MAX_TEXT_CHARS
from turnkeeper.protocol.params import Count, Name, Params, Positive, Target
from turnkeeper.protocol.params.chat import PageSize
from turnkeeper.sessions.patch import Changes

Setting = Name | UnsetType | None


class OfSession(Params, frozen=True, kw_only=True):
    key: Name
    agent_id: Name | None = None

    @property
    def target(self) -> Target:
        return Target(self.key, self.agent_id)


class Described(Params, frozen=True, kw_only=True):
    include_derived_titles: bool = False
    include_last_message: bool = False


class List(Described, frozen=True, kw_only=True):
    limit: Positive = 100
    offset: Count = 0
    agent_id: Name | None = None
    configured_agents_only: bool = False
    active_minutes: Positive | None = None
    label: Name | None = None
    spawned_by: Name | None = None
    search: str = ""
    archived: bool = False
    state: Literal["waiting", "failed", "paused"] | None = None
    # These have no effect.
    include_global: bool = False
    include_unknown: bool = False


class Describe(Described, frozen=True, kw_only=True):
    key: Name
    agent_id: Name | None = None


class Get(OfSession, frozen=True, kw_only=True):
    limit: PageSize = 200


class Preview(Params, frozen=True):
    keys: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=256)]
    limit: PageSize = 12
    max_chars: Annotated[int, Meta(ge=20, le=8000)] = 240


class Resolve(Params, frozen=True):
    key: Name | None = None
    session_id: Name | None = None
    label: Name | None = None
    agent_id: Name | None = None
    spawned_by: Name | None = None
    allow_missing: bool = False
    # These have no effect.
    include_global: bool = False
    include_unknown: bool = False


class Create(Params, frozen=True):
    key: Name | None = None
    agent_id: Name | None = None
    label: Name | None = None
    model: Name | None = None
    parent_session_key: Name | None = None
    fork: bool = False
    message: str = ""
    task: str = ""
    # This has no effect.
    emit_command_hooks: bool = False

    @property
    def first_message(self) -> str:
        return self.task.strip() or self.message.strip()

    @property
    def target(self) -> Target | None:
        return Target(self.key, self.agent_id) if self.key else None


class Send(OfSession, frozen=True, kw_only=True):
    message: str
    idempotency_key: Name | None = None
    thinking: Name | None = None
    timeout_ms: Count = 0
    attachments: tuple[Attachment, ...] = ()


class Abort(Params, frozen=True):
    key: Name | None = None
    run_id: Name | None = None
    agent_id: Name | None = None

    @property
    def target(self) -> Target | None:
        return Target(self.key, self.agent_id) if self.key else None


class Patch(OfSession, frozen=True, kw_only=True):
    create: bool = True
    label: Setting = UNSET
    title: Setting = UNSET
    category: Setting = UNSET
    archived: bool | UnsetType | None = UNSET
    pinned: bool | UnsetType | None = UNSET
    paused: bool | UnsetType | None = UNSET
    unread: bool | UnsetType | None = UNSET
    model: Setting = UNSET
    thinking_level: Setting = UNSET
    verbose_level: Setting = UNSET
    reasoning_level: Setting = UNSET
    trace_level: Setting = UNSET
    elevated_level: Setting = UNSET
    fast_mode: bool | Literal["auto"] | UnsetType | None = UNSET
    response_usage: Setting = UNSET
    group_activation: Setting = UNSET
    send_policy: Setting = UNSET
    queue_mode: Setting = UNSET
    spawned_by: Setting = UNSET

    @property
    def changes(self) -> Changes:
        given = {name: value for name, value in asdict(self).items() if value is not UNSET}
        del given["key"], given["agent_id"], given["create"]
        return cast(Changes, given)


class Reset(OfSession, frozen=True, kw_only=True):
    reason: Literal["new", "reset"] = "reset"


class Delete(OfSession, frozen=True, kw_only=True):
    delete_transcript: bool = True
    archived_only: bool = False
    expected_session_id: Name | None = None
    expected_lifecycle_revision: Name | None = None
    expected_session_updated_at: Count | None = None
    # This has no effect.
    emit_lifecycle_hooks: bool = False


class Compact(OfSession, frozen=True, kw_only=True):
    focus: str | None = None
    max_lines: Positive | None = None


class OfCheckpoint(OfSession, frozen=True, kw_only=True):
    checkpoint_id: Name


class FromCheckpoint(OfCheckpoint, frozen=True, kw_only=True):
    before: bool = False


class OfPast(OfSession, frozen=True, kw_only=True):
    past_id: Name


class Search(Params, frozen=True, kw_only=True):
    key: Name | None = None
    agent_id: Name | None = None
    query: Annotated[str, Meta(max_length=10_000)] = ""
    around: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] | None = None


class Cleanup(Params, frozen=True):
    agent: Name | None = None
    all_agents: bool = False
    enforce: bool = False
    dry_run: bool = False
    active_key: Name | None = None
    fix_missing: bool = False
    fix_dm_scope: bool = False


class Subscribe(OfSession, frozen=True, kw_only=True):
    after: str | None = None
    """The last `messageId` seen, or `""` for none. Later messages are replayed first."""


class Context(OfSession, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=0, le=1000)] = 200
    offset: Count = 0
    max_chars: Positive = MAX_TEXT_CHARS


class Tokens(OfSession, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000
