"""Params of the methods that send a message or read a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from turnkeeper.protocol.attachments import Attachment
from turnkeeper.protocol.messages import MAX_TEXT_CHARS
from turnkeeper.protocol.params import Count, Name, Params, Positive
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


class ChatSend(Params, frozen=True):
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


class InChat(Params, frozen=True, kw_only=True):
    session_key: Name
    agent_id: Name | None = None


class ChatHistory(InChat, frozen=True, kw_only=True):
    limit: PageSize = 200
    offset: Count | None = None
    max_chars: Annotated[int, Meta(ge=1, le=500_000)] = MAX_TEXT_CHARS


class MessageGet(InChat, frozen=True, kw_only=True):
    message_id: Name
    max_chars: Annotated[int, Meta(ge=1, le=2_000_000)] = 2_000_000


class ChatAbort(InChat, frozen=True, kw_only=True):
    run_id: Name | None = None
    preserve_side_runs: bool = False


class ChatInject(InChat, frozen=True, kw_only=True):
    message: str
    label: Annotated[str, Meta(max_length=100)] | None = None


class Agent(Params, frozen=True):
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


class AgentWait(Params, frozen=True):
    run_id: Name
    session_key: Name | None = None
    timeout_ms: Count = 30_000
