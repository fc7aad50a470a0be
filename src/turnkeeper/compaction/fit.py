"""Shortening tool results so that a request fits. The transcript keeps them whole."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.compaction.budget import Budget
from turnkeeper.transcript.messages import Image, Message, Text, ToolResultMessage
from turnkeeper.transcript.tokens import IMAGE_TOKENS, MESSAGE_TOKENS, shorten

RESULT_SHARE = 0.3
MIN_RESULT_TOKENS = 128
_SQUEEZE_MARGIN = 1.5  # The excess is itself an estimate.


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


def _capped(messages: Sequence[Message], max_tokens: int) -> Sequence[Message]:
    capped = None
    for at, message in enumerate(messages):
        if type(message) is ToolResultMessage and message.tokens > max_tokens:
            capped = capped or list(messages)
            capped[at] = _shortened(message, max_tokens)
    return capped or messages


def _shortened(result: ToolResultMessage, max_tokens: int) -> ToolResultMessage:
    # Remembered on the message, as its encodings are: every later request asks again.
    memo = vars(result)
    if memo.get("shortened_to") != max_tokens:
        whole = memo.get("whole_text", result.text)  # So that the marker counts all that is gone.
        images = [block for block in result.blocks if isinstance(block, Image)]
        shown = images[: max_tokens // 2 // IMAGE_TOKENS]
        text = whole
        if len(shown) < len(images):
            text += f"\n[truncated: {len(images) - len(shown)} images left out]"
        text = shorten(text, max_tokens - MESSAGE_TOKENS - len(shown) * IMAGE_TOKENS)
        shortened = replace(result, content=(Text(text), *shown))
        vars(shortened)["whole_text"] = whole
        memo.update(shortened_to=max_tokens, shortened=shortened)
    remembered: ToolResultMessage = memo["shortened"]
    return remembered
