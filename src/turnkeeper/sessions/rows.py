"""A session's row in `sessions.json`."""

from typing import Any

import msgspec


class CheckpointPlace(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    session_id: str
    session_file: str | None = None
    leaf_id: str | None = None
    entry_id: str | None = None


class Checkpoint(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, kw_only=True):
    """Where in which transcript a compaction happened."""

    checkpoint_id: str
    session_key: str
    session_id: str
    created_at: int
    reason: str
    tokens_before: int | None = None
    tokens_after: int | None = None
    summary: str | None = None
    first_kept_entry_id: str | None = None
    pre_compaction: CheckpointPlace
    post_compaction: CheckpointPlace
    follows: str | None = None
    """The entry of the conversation's compaction before it: `""` if none, `None` if unknown."""


class Fallback(msgspec.Struct, frozen=True):
    """The last reply came from another model than the session's own."""

    failed: str
    answered: str
    cause: str


class Row(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The fields that Turnkeeper uses; storage keeps any others. Times are epoch milliseconds."""

    session_id: str = ""
    session_file: str | None = None
    lifecycle_revision: str | None = None
    usage_family_session_ids: tuple[str, ...] | None = None
    # Clocks
    updated_at: int | None = None
    session_started_at: int | None = None
    last_interaction_at: int | None = None
    last_activity_at: int | None = None
    # The last run
    status: str | None = None
    started_at: int | None = None
    ended_at: int | None = None
    runtime_ms: int | None = None
    aborted_last_run: bool | None = None
    system_sent: bool | None = None
    # Management
    label: str | None = None
    title: str | None = None
    """What a chat page calls the conversation. Unlike a label, it need not be unique."""
    category: str | None = None
    pinned_at: int | None = None
    archived_at: int | None = None
    paused_at: int | None = None
    """Since when a person has had the conversation, and no model answers in it."""
    last_read_at: int | None = None
    marked_unread_at: int | None = None
    # Routing
    chat_type: str | None = None
    provider: str | None = None
    subject: str | None = None
    room: str | None = None
    space: str | None = None
    display_name: str | None = None
    route: dict[str, Any] | None = None
    origin: dict[str, Any] | None = None
    delivery_context: dict[str, Any] | None = None
    last_channel: str | None = None
    last_account_id: str | None = None
    last_to: str | None = None
    last_thread_id: str | int | None = None
    heartbeat_alerts: dict[str, int] | None = None
    """When each of the latest alerts was sent, by its digest."""
    # Toggles
    thinking_level: str | None = None
    verbose_level: str | None = None
    reasoning_level: str | None = None
    trace_level: str | None = None
    elevated_level: str | None = None
    fast_mode: bool | str | None = None
    response_usage: str | None = None
    group_activation: str | None = None
    send_policy: str | None = None
    queue_mode: str | None = None
    queue_debounce_ms: int | None = None
    queue_cap: int | None = None
    # The model that was chosen, and the one that last answered
    provider_override: str | None = None
    model_override: str | None = None
    model_override_source: str | None = None
    auth_profile_override: str | None = None
    auth_profile_override_source: str | None = None
    model_provider: str | None = None
    model: str | None = None
    fallback: Fallback | None = None
    # Tokens
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    estimated_cost_usd: float | None = None
    """The key's total in the usage ledger. Storage sets it as it commits a change to the row."""
    total_tokens: int | None = None
    """The size of the last prompt."""
    total_tokens_fresh: bool | None = None
    """False when `total_tokens` is an estimate."""
    used_tokens: int | None = None
    """That prompt with its reply and any later messages. `None` if `total_tokens` is all of it."""
    context_tokens: int | None = None
    """The size of the window."""
    # Compaction
    compaction_count: int | None = None
    compaction_checkpoints: tuple[Checkpoint, ...] | None = None
    compaction_error: str | None = None
    """Why the last compaction failed, until one succeeds."""
    memory_flush_at: int | None = None
    memory_flush_compaction_count: int | None = None
    memory_flush_failure_count: int | None = None
    # Lineage
    parent_session_key: str | None = None
    forked_from_parent: bool | None = None
    spawned_by: str | None = None

    @property
    def unread(self) -> bool:
        """Whether it was marked as unread, or has had activity since it was marked as read."""
        if self.marked_unread_at is not None:
            return True
        latest = max(self.last_interaction_at or 0, self.last_activity_at or 0)
        return self.last_read_at is not None and self.last_read_at < latest

    @property
    def chosen_model(self) -> str | None:
        """The model that the user chose. One that OpenClaw fell back to and wrote down is not."""
        if not self.model_override or self.model_override_source == "auto":
            return None
        return "/".join(filter(None, (self.provider_override, self.model_override)))


def new_row(session_id: str, now_ms: int) -> Row:
    return Row(session_id, updated_at=now_ms, session_started_at=now_ms, compaction_count=0)


def is_paused(row: Row | None) -> bool:
    """Whether a person has taken the session over."""
    return row is not None and row.paused_at is not None


def inheriting(row: Row, parent: Row) -> Row:
    """A child takes over the model that the user chose for its parent, and no counters."""
    if not parent.chosen_model:
        return row
    return msgspec.structs.replace(
        row,
        provider_override=parent.provider_override,
        model_override=parent.model_override,
        model_override_source="user",
    )
