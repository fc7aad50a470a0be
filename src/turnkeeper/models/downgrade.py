"""What to give up when a provider refuses one part of a request. Pure."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.models.classify import Fault
from turnkeeper.models.dialects.dialect import IMAGE_LEFT_OUT
from turnkeeper.models.model import ModelRequest
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Image,
    Message,
    Thinking,
    UserMessage,
)

_FILLER = AssistantMessage("Noted.")
_LARGE_IMAGE_CHARS = 5 << 20
_MODEST_OUTPUT_TOKENS = 4096


def concede(request: ModelRequest, fault: Fault) -> ModelRequest | None:
    """The request without the part that was refused, if it has one to give up."""
    match fault.refused:
        case "output" if budget := _lower_budget(request.max_output_tokens, fault):
            return replace(request, max_output_tokens=budget)
        case "tools" if request.tools:
            return replace(request, tools=())
        case "thinking" if request.thinking_level:
            return replace(request, thinking_level=None)
        case "default_thinking":
            return replace(request, thinking_level="none")
        case "order":
            spaced = alternating(request)
            return spaced if len(spaced.messages) > len(request.messages) else None
        case "signature":
            return _without(request, [b for b in _blocks(request) if isinstance(b, Thinking)])
        case "image":
            images = [block for block in _blocks(request) if isinstance(block, Image)]
            large = [image for image in images if len(image.data) > _LARGE_IMAGE_CHARS]
            return _without(request, large or images)
    return None


def alternating(request: ModelRequest) -> ModelRequest:
    """For templates that want a reply before each user's message. Merging would spoil the cache."""
    messages: list[Message] = []
    for message in request.messages:
        if messages and type(message) is UserMessage and type(messages[-1]) is not AssistantMessage:
            messages.append(_FILLER)
        messages.append(message)
    return replace(request, messages=messages)


def _lower_budget(sent: int | None, fault: Fault) -> int | None:
    asked = sent or fault.output_tokens
    room = fault.output_room or min((asked or _MODEST_OUTPUT_TOKENS) // 2, _MODEST_OUTPUT_TOKENS)
    if asked and room >= asked:
        return None
    if fault.kind == "overflow" and room < min((asked or 0) // 2, _MODEST_OUTPUT_TOKENS):
        return None  # The history has left too little for a reply, so it is what must shrink.
    # A count of the input may be approximate.
    return room - room // 20 if fault.input_tokens else room


def _blocks(request: ModelRequest) -> list[Block]:
    return [block for message in request.messages for block in message.blocks]


def _without(request: ModelRequest, unwanted: Sequence[Block]) -> ModelRequest | None:
    ids = set(map(id, unwanted))

    def cleaned(message: Message) -> Message:
        if not any(id(block) in ids for block in message.blocks):
            return message
        blocks = [
            IMAGE_LEFT_OUT if id(block) in ids else block
            for block in message.blocks
            if id(block) not in ids or isinstance(block, Image)
        ]
        return replace(message, content=tuple(blocks))

    return replace(request, messages=list(map(cleaned, request.messages))) if ids else None
