"""The seam between a turn and whatever answers it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import msgspec

from turnkeeper.config.schema import Prices
from turnkeeper.transcript.messages import Block, Message, Text, Usage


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

    @property
    def ref(self) -> str:
        return f"{self.provider}/{self.id}"


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as a model is told of it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema."""


class ModelRequest(msgspec.Struct, frozen=True):
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    max_output_tokens: int | None = None
    """`None` leaves it to the server."""
    thinking_level: str | None = None


class Completion(msgspec.Struct, frozen=True):
    content: tuple[Block, ...]
    stop_reason: Literal["stop", "length", "toolUse"] = "stop"
    usage: Usage = Usage()
    """All zero where the provider gave none. The caller works out the cost."""
    response_id: str | None = None
    suspected_truncation: bool = False
    """The server counted far fewer tokens than it was sent, so `usage` leaves the prompt out."""

    @property
    def text(self) -> str:
        return "".join([block.text for block in self.content if isinstance(block, Text)])


class Model(Protocol):
    """One model of one provider. Implement this to bring your own."""

    info: ModelInfo

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        """Make one attempt, passing each new piece of visible text to `on_text`.

        Raises `ModelError`. Cancellation must end the call at once.
        """
