"""How a context window is divided."""

from collections.abc import Iterable

import msgspec

from turnkeeper.config.schema import CompactionConfig
from turnkeeper.transcript.messages import Message

DEFAULT_RESERVE_TOKENS = 16_384
DEFAULT_KEEP_TOKENS = 20_000
MAX_SCALE = 4  # No tokenizer is denser. A higher count is made up, or has another cause.


class Budget(msgspec.Struct, frozen=True):
    """How one model's context window is divided."""

    window_tokens: int
    reserve_tokens: int
    """Left free for the next message and its reply."""
    keep_tokens: int
    """How much of the newest history a compaction leaves as it is."""

    @classmethod
    def of(cls, window_tokens: int, config: CompactionConfig) -> "Budget":
        """The caps keep a small model from compacting at its first message."""
        if config.reserve_tokens is None:
            asked = min(DEFAULT_RESERVE_TOKENS, window_tokens // 4)
        else:
            asked = min(config.reserve_tokens, window_tokens // 2)
        reserve = max(asked, min(config.reserve_tokens_floor, window_tokens // 4))
        keep = config.keep_recent_tokens
        if keep is None:
            keep = DEFAULT_KEEP_TOKENS
        return cls(window_tokens, reserve, min(keep, (window_tokens - reserve) // 2))

    @property
    def trigger_tokens(self) -> int:
        return self.window_tokens - self.reserve_tokens

    def needs_compaction(self, context_tokens: int) -> bool:
        return context_tokens > self.trigger_tokens


def total_tokens(messages: Iterable[Message]) -> int:
    """An estimate."""
    return sum(message.tokens for message in messages)


def scale_of(counted_tokens: int, estimated_tokens: int) -> float:
    """What to multiply estimates by, given a provider's count of something that was estimated."""
    return min(max(counted_tokens / max(estimated_tokens, 1), 1), MAX_SCALE)
