"""The settings that Turnkeeper acts on, under OpenClaw's names, with their defaults."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, field

from turnkeeper.config.units import ByteSize, Duration, Retention, RunRetention

DEFAULT_MAX_CONCURRENT = 1024

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(gt=0)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Port = Annotated[int, Meta(ge=0, le=65_535)]
Secret = Annotated[str, "In a file, this may also be a reference to a variable or another file."]


class Section(msgspec.Struct, frozen=True, rename="camel"):
    """One object of the config file."""

    derived: ClassVar[tuple[str, ...]] = ()
    """Fields that the loader works out, and that a file cannot set."""
    spellings: ClassVar[dict[str, str]] = {}
    """Other keys that a file may use, and the key that each stands for."""


class Prices(Section, frozen=True):
    """US dollars for a million tokens."""

    input: float = 0
    output: float = 0
    cache_read: float = 0
    cache_write: float = 0


class Compat(Section, frozen=True):
    """Where a server departs from the API that it imitates. `None` leaves it to `models.rules`."""

    supports_tools: bool = True
    supports_developer_role: bool | None = None
    supports_json_schema_response_format: bool | None = None
    supports_prompt_cache_key: bool | None = None
    supports_reasoning_effort: bool | None = None
    supports_store: bool | None = None
    supports_strict_mode: bool | None = None
    supports_temperature: bool | None = None
    supports_usage_in_streaming: bool | None = None
    requires_assistant_after_tool_result: bool | None = None
    requires_mistral_tool_ids: bool | None = None
    requires_reasoning_content_on_assistant_messages: bool | None = None
    requires_string_content: bool | None = None
    requires_thinking_as_text: bool | None = None
    requires_tool_result_name: bool | None = None
    strict_message_keys: bool | None = None
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    supported_reasoning_efforts: tuple[str, ...] | None = None
    reasoning_effort_map: dict[str, str] | None = None
    thinking_format: str | None = None
    tool_schema_profile: str | None = None
    unsupported_tool_schema_keywords: tuple[str, ...] | None = None
    cache_control_format: str | None = None


class Params(Section, frozen=True, omit_defaults=True):
    """Settings for every request to a model. A run's own settings win over them."""

    spellings: ClassVar[dict[str, str]] = {
        "top_p": "topP",
        "max_tokens": "maxTokens",
        "extra_body": "extraBody",
        "chat_template_kwargs": "chatTemplateKwargs",
    }

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Ratio | None = None
    max_tokens: Positive | None = None
    thinking: Any = None
    """A thinking level, or a boolean."""
    cache_retention: Literal["none", "short", "long"] | None = None
    provider: dict[str, Any] | None = None
    """OpenRouter's routing."""
    chat_template_kwargs: dict[str, Any] | None = None
    extra_body: dict[str, Any] | None = None
    """Fields that replace, or are added to, those of the request."""


class ModelConfig(Section, frozen=True):
    id: str
    name: str | None = None
    api: str | None = None
    context_window: Positive | None = None
    max_tokens: Positive | None = None
    reasoning: bool | None = None
    input: tuple[str, ...] | None = None
    cost: Prices | None = None
    compat: Compat = Compat()
    params: Params = Params()


class ProviderConfig(Section, frozen=True):
    derived = ("problem",)

    base_url: str | None = None
    api_key: Secret | None = None
    auth: str | None = None
    auth_header: bool = False
    """Whether the key goes in `Authorization: Bearer`, whatever the API's own header is."""
    api: str | None = None
    params: Params = Params()
    headers: dict[str, Secret] = field(default_factory=dict)
    timeout_seconds: Positive | None = None
    models: tuple[ModelConfig, ...] = ()
    problem: str | None = None
    """Why it cannot be called, such as a missing variable. Raise it as a `ConfigError` on use."""

    def __repr__(self) -> str:  # It holds credentials.
        return "<ProviderConfig>"


class ModelsConfig(Section, frozen=True):
    providers: dict[str, ProviderConfig] = field(default_factory=dict)


class ModelChoice(Section, frozen=True):
    """Each is `provider/model` or an alias. A bare string in the file is the primary."""

    primary: str | None = None
    fallbacks: tuple[str, ...] = ()


class ModelOptions(Section, frozen=True):
    alias: str | None = None
    params: Params = Params()


class QualityGuard(Section, frozen=True):
    enabled: bool = True
    max_retries: Count = 1


class MidTurnPrecheck(Section, frozen=True):
    enabled: bool = False


class MemoryFlushConfig(Section, frozen=True):
    enabled: bool = True
    model: str | None = None
    soft_threshold_tokens: Count = 4000
    force_flush_transcript_bytes: ByteSize = ByteSize(0)
    prompt: str | None = None
    system_prompt: str | None = None


class CompactionConfig(Section, frozen=True):
    enabled: bool = True
    mode: Literal["default", "safeguard"] = "default"
    provider: str | None = None
    model: str | None = None
    reserve_tokens: Count | None = None
    reserve_tokens_floor: Count | None = None
    keep_recent_tokens: Count | None = None
    max_history_share: Annotated[float, Meta(ge=0.1, le=0.9)] = 0.5
    custom_instructions: str | None = None
    identifier_policy: Literal["strict", "off", "custom"] = "strict"
    identifier_instructions: str | None = None
    recent_turns_preserve: Annotated[int, Meta(ge=0, le=12)] = 3
    quality_guard: QualityGuard = QualityGuard()
    mid_turn_precheck: MidTurnPrecheck = MidTurnPrecheck()
    post_compaction_sections: tuple[str, ...] = ()
    timeout_seconds: Annotated[float, Meta(gt=0)] = 180
    memory_flush: MemoryFlushConfig = MemoryFlushConfig()
    truncate_after_compaction: bool = False
    max_active_transcript_bytes: ByteSize = ByteSize(0)
    notify_user: bool = False


class SoftTrim(Section, frozen=True):
    max_chars: Count = 4000
    head_chars: Count = 1500
    tail_chars: Count = 1500


class HardClear(Section, frozen=True):
    enabled: bool = True
    placeholder: str = "[This old tool result was left out.]"


class ToolPolicy(Section, frozen=True):
    """Names or `*` patterns. An empty `allow` admits every tool; `deny` wins."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    approval: dict[str, bool | Literal["user"]] = {}
    """The tools whose calls wait for an operator (`true`) or for their sender (`"user"`)."""


class PruningConfig(Section, frozen=True):
    mode: Literal["off", "cache-ttl"] = "off"
    ttl: Duration = Duration(300)
    keep_last_assistants: Count = 3
    soft_trim_ratio: Ratio = 0.3
    hard_clear_ratio: Ratio = 0.5
    min_prunable_tool_chars: Count = 50_000
    soft_trim: SoftTrim = SoftTrim()
    hard_clear: HardClear = HardClear()
    tools: ToolPolicy = ToolPolicy()


class SandboxConfig(Section, frozen=True):
    workspace_access: Literal["rw", "ro", "none"] = "rw"


class ActiveHours(Section, frozen=True):
    """From `start` until just before `end`, each `HH:MM`. The span may cross midnight."""

    start: str = "00:00"
    end: str = "24:00"
    timezone: str = "user"
    """`user` for the agent's `userTimezone`, `local` for the host's zone, or a zone's name."""


class HeartbeatConfig(Section, frozen=True):
    every: Duration | None = None
    """`None` when the agent has no heartbeat; never zero."""
    model: str | None = None
    prompt: str | None = None
    target: str = "none"
    """Where replies go: `none`, `last`, `owner` or a channel."""
    to: str | None = None
    account_id: str | None = None
    active_hours: ActiveHours = ActiveHours()


class AgentConfig(Section, frozen=True):
    """One entry of `agents.list`, laid over `agents.defaults`."""

    id: str
    workspace: Path
    name: str | None = None
    instructions: str | None = None
    model: ModelChoice = ModelChoice()
    models: dict[str, ModelOptions] = field(default_factory=dict)
    params: Params = Params()
    """For every model. Those in `models` are laid over them."""
    context_tokens: Positive | None = None
    timeout_seconds: Positive = 3600
    outage_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 1800
    user_timezone: str | None = None
    date_in_prompt: bool = True
    verbose_default: Literal["off", "on", "full"] = "off"
    context_injection: Literal["always", "continuation-skip", "never"] = "always"
    bootstrap_max_chars: Positive = 20_000
    bootstrap_total_max_chars: Positive = 60_000
    compaction: CompactionConfig = CompactionConfig()
    context_pruning: PruningConfig = PruningConfig()
    heartbeat: HeartbeatConfig = HeartbeatConfig()
    sandbox: SandboxConfig = SandboxConfig()
    tools: ToolPolicy = ToolPolicy()


class WriteLockConfig(Section, frozen=True):
    acquire_timeout_ms: Positive = 60_000
    stale_ms: Positive = 1_800_000
    max_hold_ms: Positive = 300_000


class ResetPolicy(Section, frozen=True):
    mode: Literal["daily", "idle", "off"] | None = None
    at_hour: Annotated[int, Meta(ge=0, le=23)] | None = None
    idle_minutes: Positive | None = None


class SendMatch(Section, frozen=True):
    channel: str | None = None
    chat_type: str | None = None
    key_prefix: str | None = None
    raw_key_prefix: str | None = None


class SendRule(Section, frozen=True):
    action: Literal["allow", "deny"]
    match: SendMatch = SendMatch()


class SendPolicy(Section, frozen=True):
    default: Literal["allow", "deny"] = "allow"
    rules: tuple[SendRule, ...] = ()


class MaintenanceConfig(Section, frozen=True):
    """A limit that is `None` was not written by the user, so it spares people's conversations."""

    mode: Literal["enforce", "warn"] = "enforce"
    prune_after: Retention | None = None
    max_entries: Positive | None = None
    reset_archive_retention: Retention | None = None
    max_disk_bytes: ByteSize | None = None
    high_water_bytes: ByteSize | None = None


class SessionConfig(Section, frozen=True):
    main_key: str = "main"
    dm_scope: Literal["main", "per-peer", "per-channel-peer", "per-account-channel-peer"] = (
        "per-channel-peer"
    )
    identity_links: dict[str, tuple[str, ...]] = field(default_factory=dict)
    reset: ResetPolicy | None = None
    reset_by_type: dict[Literal["direct", "dm", "group", "thread"], ResetPolicy] = field(
        default_factory=dict
    )
    reset_by_channel: dict[str, ResetPolicy] = field(default_factory=dict)
    idle_minutes: Positive | None = None
    send_policy: SendPolicy = SendPolicy()
    maintenance: MaintenanceConfig = MaintenanceConfig()
    write_lock: WriteLockConfig = WriteLockConfig()


class RateLimit(Section, frozen=True):
    """How many wrong secrets one address may present before it is locked out."""

    max_attempts: Positive = 10
    window_ms: Positive = 60_000
    lockout_ms: Positive = 300_000
    exempt_loopback: bool = True


class GatewayAuth(Section, frozen=True):
    mode: Literal["token", "password"] | None = None
    token: Secret | None = None
    password: Secret | None = None
    rate_limit: RateLimit = RateLimit()

    def __repr__(self) -> str:  # It holds credentials.
        return f"<GatewayAuth {self.mode}>"


class ControlUi(Section, frozen=True):
    enabled: bool = True
    allowed_origins: tuple[str, ...] = ()


class HttpEndpoint(Section, frozen=True):
    enabled: bool = True


class HttpEndpoints(Section, frozen=True):
    chat: HttpEndpoint = HttpEndpoint()
    chat_completions: HttpEndpoint = HttpEndpoint()
    rpc: HttpEndpoint = HttpEndpoint()


class HttpConfig(Section, frozen=True):
    endpoints: HttpEndpoints = HttpEndpoints()


class Quota(Section, frozen=True):
    """What one routed sender may ask for. 0 turns a limit off."""

    messages_per_minute: Count = 120
    turns_at_once: Count = 16
    """How many sessions may have an unanswered message of theirs."""
    tokens_per_day: Count = 20_000_000
    message_tokens: Count = 200_000
    file_megabytes_per_day: Count = 250


class EndUserQuota(Quota, frozen=True):
    """What one end user may ask for, with all their tokens together. 0 turns a limit off."""

    messages_per_minute: Count = 60
    turns_at_once: Count = 8
    sessions: Count = 2000
    requests_in_flight: Count = 64
    connections: Count = 32


class QuotasConfig(Section, frozen=True):
    enabled: bool = True
    end_users: EndUserQuota = EndUserQuota()
    senders: Quota = Quota()


class EndUsers(Section, frozen=True):
    show_tools: bool = False
    """Whether they see the names and the progress of tools. Arguments and results stay hidden."""


class GatewayConfig(Section, frozen=True):
    port: Port = 18_789
    bind: Literal["loopback", "lan", "custom"] = "loopback"
    custom_bind_host: str | None = None
    trusted_proxies: tuple[str, ...] = ()
    """Addresses or networks whose `X-Forwarded-For` is believed."""
    auth: GatewayAuth = GatewayAuth()
    control_ui: ControlUi = ControlUi()
    http: HttpConfig = HttpConfig()
    end_users: EndUsers = EndUsers()


QueueMode = Literal["followup", "collect", "steer", "interrupt"]


class QueueConfig(Section, frozen=True):
    mode: QueueMode = "followup"
    by_channel: dict[str, QueueMode] = field(default_factory=dict)
    debounce_ms: Count = 500
    cap: Annotated[int, Meta(gt=0, le=10_000)] = 100


class MessagesConfig(Section, frozen=True):
    queue: QueueConfig = QueueConfig()


class StorageConfig(Section, frozen=True):
    url: Secret | None = None
    """A PostgreSQL database. With none, sessions are kept in the state directory."""
    direct_url: Secret | None = None
    """The same database without a pooler, for notifications and for noticing a node's death."""
    schema: str | None = None
    """The schema of the tables. By default, the one that has them already, or else `turnkeeper`."""

    def __repr__(self) -> str:  # It holds credentials.
        return "<StorageConfig>"


class MemoryConfig(Section, frozen=True):
    shared: bool = False


class CommandsConfig(Section, frozen=True):
    allow_from: dict[str, tuple[str | int, ...]] = field(default_factory=dict)
    owner_allow_from: tuple[str | int, ...] = ()
    """The operator, as `channel:id` or a bare id. It says where alerts go, and admits nobody.

    If it is not written, the loader fills it with the senders that `allow_from` names.
    """


class RunLogConfig(Section, frozen=True):
    keep_lines: Positive = 2000
    max_bytes: ByteSize | None = None
    """Accepted for the sake of older files. Only `keep_lines` bounds the log."""


class CronConfig(Section, frozen=True):
    enabled: bool = True
    session_retention: RunRetention = RunRetention(86_400)
    run_log: RunLogConfig = RunLogConfig()


class ToolFilter(Section, frozen=True):
    """Patterns of a server's own names for its tools. An empty `include` admits all."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


class McpServer(Section, frozen=True):
    """One entry of `mcp.servers`: a program to run, or an address."""

    derived = ("timeout_seconds", "connect_seconds")

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, Secret] = field(default_factory=dict)
    cwd: Path | None = None
    url: Secret | None = None
    transport: Literal["streamable-http", "sse"] | None = None
    """`None` tries them in this order."""
    headers: dict[str, Secret] = field(default_factory=dict)
    ssl_verify: bool = True
    client_cert: Path | None = None
    client_key: Path | None = None
    supports_parallel_tool_calls: bool = False
    tool_filter: ToolFilter = ToolFilter()
    timeout_seconds: float = 60
    connect_seconds: float | None = None

    def __repr__(self) -> str:  # It holds credentials.
        return "<McpServer>"


class McpConfig(Section, frozen=True):
    servers: dict[str, McpServer] = field(default_factory=dict)


class Config(Section, frozen=True):
    """Everything, after the files, the environment and the defaults have been combined."""

    derived = (
        "state_dir",
        "path",
        "default_agent_id",
        "max_concurrent",
        "ignored",
        "environ",
        "agents_from_code",
    )

    state_dir: Path
    path: Path
    agents: dict[str, AgentConfig]
    default_agent_id: str = "main"
    agents_from_code: bool = False
    """Whether the program listed the agents, and not a file."""
    max_concurrent: Positive = DEFAULT_MAX_CONCURRENT
    models: ModelsConfig = ModelsConfig()
    session: SessionConfig = SessionConfig()
    gateway: GatewayConfig = GatewayConfig()
    quotas: QuotasConfig = QuotasConfig()
    tools: ToolPolicy = ToolPolicy()
    mcp: McpConfig = McpConfig()
    memory: MemoryConfig = MemoryConfig()
    commands: CommandsConfig = CommandsConfig()
    cron: CronConfig = CronConfig()
    storage: StorageConfig = StorageConfig()
    messages: MessagesConfig = MessagesConfig()
    ignored: tuple[str, ...] = ()
    """The paths of the settings that only OpenClaw acts on."""
    environ: dict[str, str] = field(default_factory=dict)
    """Where provider keys are looked up."""

    def __repr__(self) -> str:  # It holds credentials.
        return f"<Config of {self.state_dir}>"
