"""Shortening messages so that a request fits. The transcript keeps them whole."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.compaction.budget import Budget, total_tokens
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Document,
    Image,
    Message,
    Text,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.tokens import IMAGE_TOKENS, MESSAGE_TOKENS, shorten

RESULT_SHARE = 0.3
MIN_RESULT_TOKENS = 128
_SQUEEZE_MARGIN = 1.5  # The excess is itself an estimate.
_GAP = "[Earlier messages were left out.]"


def fit_results(messages: Sequence[Message], budget: Budget) -> Sequence[Message]:
    """`messages` with no tool result over its share of the window, whatever else they hold."""
    return _capped(messages, max(int(budget.window_tokens * RESULT_SHARE), MIN_RESULT_TOKENS))


def squeeze_results(messages: Sequence[Message], excess_tokens: int) -> Sequence[Message] | None:
    """Free `excess_tokens` by shortening the largest tool results, or `None` if that cannot."""
    sizes = [message.tokens for message in messages if type(message) is ToolResultMessage]

    def freed(cap: int) -> int:
        return sum(size - cap for size in sizes if size > cap)

    if freed(MIN_RESULT_TOKENS) < excess_tokens:
        return None
    higher_caps = range(MIN_RESULT_TOKENS + 1, max(sizes, default=0) + 1)
    wanted = excess_tokens * _SQUEEZE_MARGIN
    enough = bisect_left(higher_caps, True, key=lambda cap: freed(cap) < wanted)
    return _capped(messages, MIN_RESULT_TOKENS + enough)


def fit_history(messages: Sequence[Message], max_tokens: int) -> Sequence[Message]:
    """As much as fits, for a request that can do without the rest; nothing if nothing does.

    Long messages lose their middles first, and then the oldest steps go.
    """
    if total_tokens(messages) <= max_tokens:
        return messages
    cap = max(max_tokens // 4, MIN_RESULT_TOKENS)
    capped = [
        _shortened(message, cap) if message.tokens > cap and not _calls_tools(message) else message
        for message in messages
    ]
    if total_tokens(capped) <= max_tokens:
        return capped
    gap = UserMessage(_GAP)  # Never a shared one: a request's first message remembers the rest.
    spare, start = max_tokens - gap.tokens, len(capped)
    for at in reversed(range(len(capped))):
        if (spare := spare - capped[at].tokens) < 0:
            break
        if type(capped[at]) is not ToolResultMessage:
            start = at
    return [gap, *capped[start:]] if start < len(capped) else []


def _calls_tools(message: Message) -> bool:
    return type(message) is AssistantMessage and bool(message.tool_calls)


def _capped(messages: Sequence[Message], max_tokens: int) -> Sequence[Message]:
    capped = None
    for at, message in enumerate(messages):
        if type(message) is ToolResultMessage and message.tokens > max_tokens:
            capped = capped or list(messages)
            capped[at] = _shortened(message, max_tokens)
    return capped or messages


def _shortened(message: Message, max_tokens: int) -> Message:
    memo = message.memo  # Every later request asks again.
    if memo.shortened is None or memo.shortened[0] != max_tokens:
        whole = memo.whole_text or _as_text(message)  # So that the marker counts all that is gone.
        images = [block for block in message.blocks if isinstance(block, Image)]
        shown = images[: max_tokens // 2 // IMAGE_TOKENS]
        text = whole
        if len(shown) < len(images):
            text += f"\n[truncated: {len(images) - len(shown)} images left out]"
        text = shorten(text, max_tokens - MESSAGE_TOKENS - len(shown) * IMAGE_TOKENS)
        shortened = replace(message, content=(Text(text), *shown))
        shortened.memo.whole_text = whole
        memo.shortened = (max_tokens, shortened)
    return memo.shortened[1]


def _as_text(message: Message) -> str:
    """With a text file's content, which can be shortened, and a note for a PDF, which cannot."""
    parts = []
    for block in message.blocks:
        if isinstance(block, Text):
            parts.append(block.text)
        elif isinstance(block, Document):
            content = "[This PDF is too long, and was left out.]" if block.is_pdf else block.as_text
            parts.append(f"\n{block.name}:\n{content}\n")
    return "".join(parts)
