"""Params of the methods that send a message or read a conversation."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta
from msgspec.structs import asdict

from turnkeeper.errors import InvalidRequestError
from turnkeeper.protocol.attachments import Attachment
from turnkeeper.protocol.messages import MAX_TEXT_CHARS
from turnkeeper.protocol.params import Count, Name, Params, Positive, Target
from turnkeeper.runs.settings import Output, Settings
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import Inbound

PageSize = Annotated[int, Meta(ge=1, le=1000)]


class Route(Params, frozen=True):
    channel: Name
    peer: Name
    chat_type: Literal["direct", "group", "channel", "room"] = "direct"
    account: Name | None = None
    thread: Name | None = None
    agent_id: Name | None = None

    def inbound(self, agent_id: str | None = None) -> Inbound:
        agent_id = self.agent_id or agent_id
        return Inbound(self.channel, self.peer, self.chat_type, self.account, self.thread, agent_id)


class Person(Params, frozen=True):
    id: Name
    name: Name | None = None


class RunSettings(Params, frozen=True, kw_only=True):
    """The params of every method that sends a message, on how the model is asked."""

    output_schema: dict[str, Any] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    max_output_tokens: Positive | None = None
    tool_choice: Name | None = None

    @property
    def settings(self) -> Settings | None:
        output = None if self.output_schema is None else Output(self.output_schema)
        settings = Settings(self.temperature, self.max_output_tokens, self.tool_choice, output)
        return None if settings == Settings() else settings


class ChatSend(RunSettings, frozen=True):
    message: str
    idempotency_key: Name
    session_key: Name | None = None
    agent_id: Name | None = None
    session_id: Name | None = None
    thinking: Name | None = None
    timeout_ms: Count = 0
    attachments: tuple[Attachment, ...] = ()
    route: Route | None = None
    sender: Person | None = None
    metadata: dict[str, Any] | None = None
    respond: bool = True
    authorised: bool | None = None
    model: Name | None = None
    extra_system_prompt: str | None = None
    suppress_command_interpretation: bool = False
    originating_channel: Name | None = None
    originating_to: Name | None = None
    originating_account_id: Name | None = None
    originating_thread_id: Name | None = None
    # These have no effect.
    deliver: bool = False
    fast_mode: bool | Literal["auto"] = False
    fast_auto_on_seconds: Positive | None = None
    expected_session_routing_contract: str | None = None
    system_input_provenance: dict[str, Any] | None = None
    system_provenance_receipt: str | None = None

    @property
    def inbound(self) -> Inbound | None:
        """Where the reply goes: `route`, or OpenClaw's `originating…` params."""
        if self.route:
            return self.route.inbound(self.agent_id)
        channel, peer = self.originating_channel, self.originating_to
        if not (channel or peer):
            return None
        if not (channel and peer):
            raise InvalidRequestError("originatingChannel and originatingTo are given together.")
        in_group = keys.is_group((self.session_key or "").lower())
        account, thread = self.originating_account_id, self.originating_thread_id
        return Inbound(
            channel, peer, "group" if in_group else "direct", account, thread, self.agent_id
        )

    @property
    def commands_count(self) -> bool | None:
        """Whether its slash commands count; `None` leaves that to `commands.allowFrom`."""
        return False if self.suppress_command_interpretation else self.authorised

    @property
    def target(self) -> Target:
        if name := self.session_key or self.inbound:
            return Target(name, self.agent_id)
        raise InvalidRequestError(
            "invalid chat.send params: must have required property 'sessionKey', or 'route'"
        )


class InChat(Params, frozen=True, kw_only=True):
    session_key: Name
    agent_id: Name | None = None

    @property
    def target(self) -> Target:
        return Target(self.session_key, self.agent_id)


class ChatHistory(InChat, frozen=True, kw_only=True):
    limit: PageSize = 200
    offset: Count | None = None
    past_id: Name | None = None
    around: Name | None = None
    max_chars: Annotated[int, Meta(ge=1, le=500_000)] = MAX_TEXT_CHARS


class MessageGet(InChat, frozen=True, kw_only=True):
    message_id: Name
    past_id: Name | None = None
    max_chars: Annotated[int, Meta(ge=1, le=2_000_000)] = 2_000_000


class ChatRegenerate(InChat, frozen=True, kw_only=True):
    idempotency_key: Name
    message_id: Name | None = None
    by: Name | None = None


class ChatEdit(RunSettings, frozen=True, kw_only=True):
    session_key: Name
    agent_id: Name | None = None
    idempotency_key: Name
    message_id: Name
    message: str
    attachments: tuple[Attachment, ...] | None = None
    by: Name | None = None
    model: Name | None = None
    extra_system_prompt: str | None = None

    @property
    def target(self) -> Target:
        return Target(self.session_key, self.agent_id)

    @classmethod
    def of(cls, send: ChatSend, message_id: str) -> Self:
        """The edit that puts `send`'s message, with its options, in place of `message_id`."""
        shared = {name: it for name, it in asdict(send).items() if name in cls.__struct_fields__}
        return cls(**shared, message_id=message_id)


class ChatPending(InChat, frozen=True, kw_only=True):
    pass


class ChatAbort(InChat, frozen=True, kw_only=True):
    run_id: Name | None = None
    preserve_side_runs: bool = False


class ChatRetry(InChat, frozen=True, kw_only=True):
    run_id: Name
    idempotency_key: Name


class ChatSay(InChat, frozen=True, kw_only=True):
    message: str
    idempotency_key: Name
    sender: Person | None = None


class ChatInject(InChat, frozen=True, kw_only=True):
    message: str
    label: Annotated[str, Meta(max_length=100)] | None = None


class Agent(RunSettings, frozen=True):
    message: str
    idempotency_key: Name
    session_key: Name | None = None
    session_id: Name | None = None
    agent_id: Name | None = None
    channel: Name | None = None
    to: Name | None = None
    account_id: Name | None = None
    thread_id: Name | None = None
    deliver: bool = False
    provider: Name | None = None
    model: Name | None = None
    thinking: Name | None = None
    timeout: Count = 0
    label: Name | None = None
    extra_system_prompt: str | None = None
    attachments: tuple[Attachment, ...] = ()
    # These have no effect.
    lane: str | None = None
    best_effort_deliver: bool = False
    cleanup_bundle_mcp_on_run_end: bool = False
    input_provenance: dict[str, Any] | None = None

    @property
    def inbound(self) -> Inbound | None:
        if not self.to:
            return None
        channel = self.channel or "cli"
        return Inbound(channel, self.to, "direct", self.account_id, self.thread_id, self.agent_id)

    @property
    def target(self) -> Target | None:
        """`None` for a `sessionId`, which has to be looked up, and where nothing is named."""
        if self.session_id and not self.session_key:
            return None
        name = self.session_key or self.inbound or ("main" if self.agent_id else None)
        return Target(name, self.agent_id) if name else None


class AgentWait(Params, frozen=True):
    run_id: Name
    session_key: Name | None = None
    timeout_ms: Count = 30_000
