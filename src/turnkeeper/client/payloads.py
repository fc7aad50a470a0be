"""What the client reads of a gateway's answers and events. Fields that it does not know pass."""

from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec

from turnkeeper import jsontext
from turnkeeper.client.errors import ProtocolError
from turnkeeper.protocol import frames
from turnkeeper.transcript.messages import Sender, Usage

T = TypeVar("T")


class _Payload(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Policy(_Payload, frozen=True):
    max_payload: int = frames.MAX_FRAME_BYTES
    tick_interval_ms: Annotated[float, msgspec.Meta(gt=0)] = frames.TICK_SECONDS * 1000


class Server(_Payload, frozen=True):
    version: str = ""


class Features(_Payload, frozen=True):
    methods: tuple[str, ...] = ()
    events: tuple[str, ...] = ()


class SessionDefaults(_Payload, frozen=True):
    default_agent_id: str = "main"
    main_key: str = "main"


class Snapshot(_Payload, frozen=True):
    uptime_ms: float = 0
    session_defaults: SessionDefaults = SessionDefaults()


class Hello(_Payload, frozen=True):
    """What a gateway says of itself when it accepts a connection."""

    server: Server = Server()
    features: Features = Features()
    snapshot: Snapshot = Snapshot()
    policy: Policy = Policy()


class Stored(_Payload, frozen=True):
    id: str = ""
    kind: str | None = None
    replaces: str | None = None
    truncated: bool = False


class Message(_Payload, frozen=True):
    """A stored message, as a gateway shows it."""

    role: str
    """`user`, `assistant`, `toolResult`, or `system` for a compaction."""
    content: str | tuple[dict[str, Any], ...] = ""
    timestamp: int = 0
    sender: Sender | None = None
    provider: str | None = None
    model: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    stored: Stored = msgspec.field(default=Stored(), name="__openclaw")

    @property
    def id(self) -> str:
        """Its entry in the transcript, which `follow` takes as `after`."""
        return self.stored.id

    @property
    def replaces(self) -> str | None:
        """After an edit or a regenerate, the id of the first message that was withdrawn."""
        return self.stored.replaces

    @property
    def truncated(self) -> bool:
        """Its text was cut short. The method `chat.message.get` gives all of it."""
        return self.stored.truncated

    @property
    def text(self) -> str:
        """Its text blocks, joined."""
        if isinstance(self.content, str):
            return self.content
        return "".join(part.get("text", "") for part in self.content if part.get("type") == "text")


class SessionState(_Payload, frozen=True):
    active_run_ids: tuple[str, ...] = ()


class Parked(_Payload, frozen=True):
    """Why a run waits for its model. An end user's token is not shown the `cause`."""

    kind: str
    until_ms: int
    cause: str = ""


class InFlight(_Payload, frozen=True):
    run_id: str
    text: str = ""
    parked: Parked | None = None


class History(_Payload, frozen=True):
    """One page of a session's messages, oldest first."""

    messages: tuple[Message, ...] = ()
    has_more: bool = False
    session_id: str = ""
    session_info: SessionState | None = None
    in_flight_run: InFlight | None = None


class Ack(_Payload, frozen=True):
    """The answer to `chat.send`. That to `/stop` has no run."""

    run_id: str | None = None
    status: str = ""
    aborted: bool = False


class Aborted(_Payload, frozen=True):
    run_ids: tuple[str, ...] = ()


class ChatEvent(_Payload, frozen=True):
    run_id: str
    session_key: str
    state: str
    message: Message | None = None
    """In a delta, all of the message so far."""
    message_id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    error_message: str = ""
    error_kind: str | None = None
    answered_by: str | None = None
    output: Any = msgspec.UNSET
    left_out: tuple[str, ...] = ()
    wait_ids: tuple[str, ...] = ()


class ParkedEvent(_Payload, frozen=True):
    run_id: str
    session_key: str
    parked: Parked | None


class MessageEvent(_Payload, frozen=True):
    message_id: str
    message: Message


class Event(msgspec.Struct, frozen=True):
    """One event of the gateway: its name, and its payload as plain JSON values."""

    name: str
    payload: Any


def read(payload: msgspec.Raw, shape: type[T]) -> T:
    try:
        value: T = jsontext.decode(bytes(payload), _decoder(shape))  # type: ignore[arg-type]
    except msgspec.DecodeError as error:
        raise ProtocolError(f"The gateway's {shape.__name__} is malformed: {error}") from None
    return value


@cache
def _decoder(shape: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, strict=False)
