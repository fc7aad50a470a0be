"""`contextPruning`: old tool results are trimmed in the request, once the prompt cache is cold."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.compaction.budget import total_tokens
from turnkeeper.config.schema import PruningConfig, SoftTrim
from turnkeeper.tools.policy import permits
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Image,
    Message,
    Text,
    ToolResultMessage,
)


def prune(
    messages: Sequence[Message], config: PruningConfig, window_tokens: int
) -> Sequence[Message]:
    """`messages` with old tool results trimmed or cleared.

    All is decided by the messages up to the latest pause that outlasted the ttl. Until the next
    such pause, each request is therefore a prefix of the next, and the provider's cache holds.
    """
    if config.mode == "off":
        return messages
    cold = messages[: _latest_cold_length(messages, config.ttl * 1000)]
    tokens = total_tokens(cold)
    if tokens < window_tokens * config.soft_trim_ratio:
        return messages
    pruned = list(messages)
    prunable = _prunable(cold, config)
    for at in prunable:
        pruned[at] = _trimmed(cold[at], config.soft_trim)
        tokens -= cold[at].tokens - pruned[at].tokens
    prunable_chars = sum(len(pruned[at].text) for at in prunable)
    if config.hard_clear.enabled and prunable_chars >= config.min_prunable_tool_chars:
        for at in prunable:
            if tokens < window_tokens * config.hard_clear_ratio:
                break
            tokens -= pruned[at].tokens
            pruned[at] = _with_text(pruned[at], config.hard_clear.placeholder)
            tokens += pruned[at].tokens
    return pruned


def _latest_cold_length(messages: Sequence[Message], ttl_ms: float) -> int:
    """How many messages there were when one last came later than the ttl after a model call."""
    length = called_at = 0
    for at, message in enumerate(messages):
        if type(message) is AssistantMessage:
            called_at = message.timestamp
        elif called_at and message.timestamp - called_at >= ttl_ms:
            length, called_at = at + 1, 0
    return length


def _prunable(messages: Sequence[Message], config: PruningConfig) -> list[int]:
    replies = [at for at, message in enumerate(messages) if type(message) is AssistantMessage]
    # Results that no model call has read yet are never old.
    spared = replies[-max(config.keep_last_assistants, 1) :]
    return [
        at
        for at, message in enumerate(messages[: spared[0] if spared else 0])
        if type(message) is ToolResultMessage
        and not any(isinstance(block, Image) for block in message.blocks)
        and permits([config.tools], message.tool_name)
    ]


def _trimmed(result: Message, trim: SoftTrim) -> Message:
    text = result.text
    left_out = len(text) - trim.head_chars - trim.tail_chars
    if len(text) <= trim.max_chars or left_out <= 0:
        return result
    head, tail = text[: trim.head_chars], text[len(text) - trim.tail_chars :]
    return _with_text(result, f"{head}\n[trimmed: {left_out} characters left out]\n{tail}")


def _with_text(result: Message, text: str) -> Message:
    return replace(result, content=(Text(text),)) if len(text) < len(result.text) else result
