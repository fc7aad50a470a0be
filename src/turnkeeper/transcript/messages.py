"""Messages as transcripts store them. Models are sent these same values."""

import base64
import re
from dataclasses import dataclass
from typing import Any, TypeGuard

import msgspec

from turnkeeper import jsontext
from turnkeeper.transcript.memo import cached_property
from turnkeeper.transcript.tokens import IMAGE_TOKENS, MESSAGE_TOKENS, estimate_tokens

GATEWAY_PROVIDER = "openclaw"
"""The provider of assistant messages that a gateway wrote, and no model."""
OWN_PROVIDER = "turnkeeper"
"""The provider of assistant messages that no model of their session wrote."""
SAID = "said"
"""With `OWN_PROVIDER`, the model of what a colleague or another session said to the chat."""
PDF = "application/pdf"

_PAGE_TOKENS = 2500  # Providers count each page's text and a picture of it.
_PAGE_BYTES = 100_000
_PAGE = re.compile(rb"/Type\s*/Page\b")


class _Block(msgspec.Struct, frozen=True, tag_field="type", rename="camel", omit_defaults=True):
    pass


class Text(_Block, frozen=True, gc=False, tag="text"):
    """Text that the person sees."""

    text: str
    text_signature: str | None = None
    """Opaque state that the provider wants back with this text."""


class Thinking(_Block, frozen=True, tag="thinking"):
    """A model's reasoning. It is sent back only to the model that wrote it."""

    thinking: str
    thinking_signature: str | None = None
    """Opaque state that the provider wants back: a signature, or the reasoning encrypted."""
    bound_to: int | None = None
    """A checksum of the prompt, tools and messages that the signature is valid after."""


class Image(_Block, frozen=True, tag="image"):
    """A picture, in a user's message or a tool's result."""

    data: str
    """Base64."""
    mime_type: str


class Document(_Block, frozen=True, tag="document"):
    """A PDF or a text file, in a user's message or a tool's result."""

    data: str
    """Base64. Any type but `application/pdf` is read as UTF-8 text."""
    mime_type: str
    name: str = ""

    @property
    def is_pdf(self) -> bool:
        """Whether it needs a model that reads PDFs. Every model can read the other kinds."""
        return self.mime_type == PDF

    @property
    def as_text(self) -> str:
        """The content of a text file."""
        return base64.b64decode(self.data).decode("utf-8-sig", errors="replace")


class ToolCall(_Block, frozen=True, tag="toolCall"):
    """A model's request to run a tool."""

    id: str
    name: str
    arguments: dict[str, Any]
    malformed_arguments: str | None = None
    """What the model wrote, when that was not a JSON object."""
    with_previous: bool = False
    """It runs beside the call before it. If not, it starts once all earlier results are stored."""
    unique_id: str | None = None
    """The tool's `context.call_id`. A provider's `id` may repeat from message to message."""
    thought_signature: str | None = None
    """Opaque state that the provider wants back with this call."""


Block = Text | Thinking | Image | Document | ToolCall


class Cost(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    """US dollars."""

    input: float = 0
    output: float = 0
    cache_read: float = 0
    cache_write: float = 0
    total: float = 0


class Usage(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    """Tokens of one model call. `input` leaves out what the cache served or took in."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    total_tokens: int = 0
    cost: Cost = Cost()

    @property
    def prompt_tokens(self) -> int:
        """The size of the whole request, cached or not."""
        return self.input + self.cache_read + self.cache_write


class Sender(msgspec.Struct, frozen=True, omit_defaults=True):
    """The person who wrote a message, as their channel knows them."""

    id: str
    name: str | None = None


@dataclass(slots=True)
class Memo:
    """Work on one message that is kept for the next request. Losing it costs only time."""

    history: object = None
    """On a request's first message: all its messages, as `models.history` last encoded them."""
    shortened: "tuple[int, Message] | None" = None
    """A limit in tokens, and this tool result cut to it."""
    whole_text: str | None = None
    """On a result that was cut: its text before that."""


class _Message(msgspec.Struct, frozen=True, dict=True, tag_field="role", rename="camel"):
    content: str | tuple[Block, ...]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (Text(self.content),) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join([block.text for block in self.content if isinstance(block, Text)])

    @cached_property
    def tokens(self) -> int:
        """An estimate."""
        return MESSAGE_TOKENS + sum(map(_block_tokens, self.blocks))

    @cached_property
    def has_media(self) -> bool:
        """Whether it holds a picture or a PDF."""
        return any(map(is_media, self.blocks))

    @cached_property
    def memo(self) -> Memo:
        """The one mutable part of a message. It is never stored, compared or copied."""
        return Memo()


class UserMessage(_Message, frozen=True, tag="user", omit_defaults=True):
    """What a person or a job sent. `text` has its words, and `blocks` its attachments too."""

    timestamp: int = 0
    idempotency_key: str | None = None
    sender: Sender | None = None
    metadata: dict[str, Any] | None = None
    in_group: bool = False


class AssistantMessage(_Message, frozen=True, tag="assistant", omit_defaults=True):
    """What one model call wrote: text, thinking and `tool_calls`, with the call's `usage`."""

    api: str = ""
    provider: str = ""
    model: str = ""
    usage: Usage | None = None
    stop_reason: str = ""
    """A model's `StopReason`, or `error` or `aborted`."""
    timestamp: int = 0
    response_id: str | None = None
    error_message: str | None = None
    error_type: str | None = None
    left_out: tuple[str, ...] = ()
    """The parts of its request that the provider refused, and that the model did not get."""
    sender: Sender | None = None
    """The colleague who wrote it in the model's place."""

    @cached_property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that it makes, in order."""
        return tuple(block for block in self.blocks if isinstance(block, ToolCall))

    @property
    def is_said(self) -> bool:
        """Whether a colleague or another session said it, in the model's place."""
        return self.provider == OWN_PROVIDER and self.model == SAID

    @property
    def failed(self) -> bool:
        """Whether it only closes a run that ended with an error or an abort."""
        return self.stop_reason in ("error", "aborted")


class ToolResultMessage(_Message, frozen=True, tag="toolResult"):
    """The result of the tool call `tool_call_id`, as the model is sent it."""

    tool_call_id: str
    tool_name: str = ""
    is_error: bool = False
    timestamp: int = 0
    usage: Usage | msgspec.UnsetType | None = msgspec.UNSET
    """What the sub-agent that answered the call used."""


Message = UserMessage | AssistantMessage | ToolResultMessage


def is_media(block: Block) -> TypeGuard[Image | Document]:
    """Whether a block is a picture or a PDF, which not every model can read."""
    return type(block) is Image or (type(block) is Document and block.is_pdf)


def _block_tokens(block: Block) -> int:
    match block:
        case Text():
            return estimate_tokens(block.text)
        case Thinking():
            return estimate_tokens(block.thinking)
        case Image():
            return IMAGE_TOKENS
        case Document() if block.is_pdf:
            data = base64.b64decode(block.data)
            # A PDF may compress its list of pages, and then only its size is left to go by.
            return _PAGE_TOKENS * (len(_PAGE.findall(data)) or 1 + len(data) // _PAGE_BYTES)
        case Document():
            return MESSAGE_TOKENS + estimate_tokens(block.as_text)
        case ToolCall():
            arguments = jsontext.encode(block.arguments).decode()
            return MESSAGE_TOKENS + estimate_tokens(f"{block.name} {arguments}")
