"""The seam between a turn and whatever answers it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import msgspec

from turnkeeper.config.schema import Prices
from turnkeeper.transcript.messages import Block, Message, Text, Usage

StopReason = Literal["stop", "toolUse", "length", "refused", "filtered", "interrupted"]
"""Why a model stopped. Only `stop` and `toolUse` end a whole reply.

`length` is the output limit, `refused` the model's own refusal, `filtered` the provider's content
filter, and `interrupted` a fault of the provider's, after which asking again may help.
"""

LeftOut = Literal[
    "tools",
    "images",
    "documents",
    "thinking_level",
    "temperature",
    "tool_choice",
    "output_schema",
]
"""A part of a request that the model did not get, or that its provider does not enforce."""


class ModelInfo(msgspec.Struct, frozen=True):
    """What is known of a model without calling it."""

    provider: str
    id: str
    api: str = "openai-completions"
    context_window: int = 200_000
    max_output_tokens: int | None = None
    supports_tools: bool = True
    supports_images: bool = False
    reasoning: bool = False
    prices: Prices = Prices()
    window_is_configured: bool = False
    """Whether the config names `context_window`. If so, sessions use all of it."""
    keeps_notes: bool = True
    """Whether its replies are offered `memory_append`. A tiny model saves what it should say."""

    @property
    def ref(self) -> str:
        """The model's name in settings: `provider/id`."""
        return f"{self.provider}/{self.id}"


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as a model is told of it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema. Each provider is sent as much of it as that provider accepts."""


class ModelRequest(msgspec.Struct, frozen=True):
    """One call to a model. Change a part with `msgspec.structs.replace`, which keeps the rest."""

    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    max_output_tokens: int | None = None
    """`None` leaves it to the server."""
    thinking_level: str | None = None
    temperature: float | None = None
    tool_choice: str | None = None
    """`auto`, `none`, `required`, or the name of the tool that the model must call."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema for the reply's text. The caller still checks the reply against it."""
    needs_tools: bool = False
    """Whether a provider's refusal of `tools` is an error. If not, the model is asked without."""
    session_key: str | None = None
    """Whose request this is. What a provider refuses is left out of that session's alone."""


class Completion(msgspec.Struct, frozen=True):
    """A model's answer to one request."""

    content: tuple[Block, ...]
    stop_reason: StopReason = "stop"
    usage: Usage = Usage()
    """All zero where the provider gave none. The caller works out the cost."""
    response_id: str | None = None
    left_out: tuple[LeftOut, ...] = ()
    """For `tool_choice` and `output_schema`, the model was asked in words instead."""

    @property
    def text(self) -> str:
        """The visible text, without thinking or tool calls."""
        return "".join([block.text for block in self.content if isinstance(block, Text)])

    @property
    def is_whole(self) -> bool:
        """Whether the model finished. If not, none of its tool calls may run."""
        return self.stop_reason in ("stop", "toolUse")


class Model(Protocol):
    """One model of one provider. Implement this to bring your own."""

    info: ModelInfo

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        """Make one attempt, and return the whole answer. Cancellation must end the call at once.

        Args:
            request: What the model is asked.
            on_text: To be called with each new piece of visible text.

        Raises:
            ModelError: The attempt failed. Its `kind` decides whether it is tried again.
        """
