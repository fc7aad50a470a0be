"""A conversation as text for a summariser, in pieces that fit its window."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.transcript.memo import cached_property
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Document,
    Image,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
)
from turnkeeper.transcript.tokens import estimate_tokens

_CHARS_PER_TOKEN = 4  # The most that an estimate allows, so longer text need not be measured.
_LABEL_CHARS = 80


class Passage(msgspec.Struct, frozen=True, dict=True):
    """A message, a summary, or a tool call with its result."""

    label: str
    text: str
    opens_step: bool = True
    """False where it belongs with the passage before, as the calls of one message do."""
    continued: bool = False

    def __str__(self) -> str:
        return f"{self.label}{' (continued)' if self.continued else ''}: {self.text}\n\n"

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(str(self))


def passages_of(messages: Sequence[Message]) -> Iterator[Passage]:
    """`messages` has each call's result right after the message that made it, in order."""
    calls: Iterator[ToolCall] = iter(())
    opens_step = True
    for message in messages:
        text = _visible_text(message)
        if isinstance(message, ToolResultMessage):
            call = next(calls)
            outcome = "Error" if message.is_error else "Result"
            text = f"{jsontext.encode(call.arguments).decode()}\n{outcome}: {text}"
            yield Passage(f"Tool {call.name[:_LABEL_CHARS]}", text, opens_step)
            opens_step = False
        elif isinstance(message, AssistantMessage):
            calls, opens_step = iter(message.tool_calls), not text
            if text:
                yield Passage("Assistant", text)
        else:
            yield Passage("User", text)


def take_chunk(passages: Sequence[Passage], max_tokens: int) -> tuple[str, Sequence[Passage]]:
    """The text of as many whole steps as fit, and the passages that remain.

    A step that no chunk could hold is parted between its calls, and a passage between its words.
    """
    end = step_start = tokens = 0
    for passage in passages:
        if passage.opens_step:
            step_start = end
        if len(passage.text) > max_tokens * _CHARS_PER_TOKEN:
            break
        tokens += passage.tokens
        if tokens > max_tokens:
            break
        end += 1
    else:
        step_start = end
    if end := step_start or end:
        return "".join(map(str, passages[:end])).rstrip("\n"), passages[end:]
    head, rest = _split(passages[0], max_tokens)
    return str(head).rstrip("\n"), [rest, *passages[1:]]


def _split(passage: Passage, max_tokens: int) -> tuple[Passage, Passage]:
    text = passage.text
    length = min(len(text), max_tokens * _CHARS_PER_TOKEN)
    while length > 1:
        word_end = max(text.rfind(gap, length * 3 // 4, length) for gap in " \n") + 1
        length = word_end or length
        tokens = replace(passage, text=text[:length]).tokens
        if tokens <= max_tokens:
            break
        length = max(length * max_tokens // tokens - 1, 1)
    return replace(passage, text=text[:length]), Passage(passage.label, text[length:], True, True)


def _visible_text(message: Message) -> str:
    parts = []
    for block in message.blocks:
        match block:
            case Text():
                parts.append(block.text)
            case Image():
                parts.append(" [image] ")
            case Document():
                parts.append(f" [file {block.name}] {'' if block.is_pdf else block.as_text} ")
    return "".join(parts)
