"""How a context window is divided."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from turnkeeper.config.schema import AgentConfig, CompactionConfig
from turnkeeper.models.model import ModelInfo
from turnkeeper.transcript.messages import Message

DEFAULT_RESERVE_TOKENS = 16_384
DEFAULT_RESERVE_FLOOR_TOKENS = 20_000
DEFAULT_KEEP_TOKENS = 20_000
DEFAULT_MAX_TRIGGER_TOKENS = 272_000
"""Past this, one message on a cold cache costs dollars, and some providers raise their prices."""
MAX_SCALE = 4  # No tokenizer is denser. A higher count is made up, or has another cause.


class Budget(msgspec.Struct, frozen=True):
    """How one model's context window is divided."""

    window_tokens: int
    reserve_tokens: int
    """Left free for the next message and its reply."""
    keep_tokens: int
    """How much of the newest history a compaction leaves as it is."""
    max_trigger_tokens: int | None = None

    @classmethod
    @lru_cache(maxsize=256)  # A turn asks for its budget several times.
    def of(
        cls, window_tokens: int, config: CompactionConfig, *, is_chosen: bool = True
    ) -> "Budget":
        """Divide a window. The caps keep a small model from compacting at its first message.

        `is_chosen` says that the config names the window. If it names neither that nor a reserve,
        a very large window is compacted long before it is full.
        """
        floor = config.reserve_tokens_floor
        is_chosen = is_chosen or config.reserve_tokens is not None or floor is not None
        if floor is None:
            floor = DEFAULT_RESERVE_FLOOR_TOKENS
        if config.reserve_tokens is None:
            asked = min(DEFAULT_RESERVE_TOKENS, window_tokens // 4)
        else:
            asked = min(config.reserve_tokens, window_tokens // 2)
        reserve = max(asked, min(floor, window_tokens // 4))
        keep = config.keep_recent_tokens
        if keep is None:
            keep = DEFAULT_KEEP_TOKENS
        cap = None if is_chosen else DEFAULT_MAX_TRIGGER_TOKENS
        trigger = min(window_tokens - reserve, cap or window_tokens)
        return cls(window_tokens, reserve, min(keep, trigger // 2), cap)

    @property
    def trigger_tokens(self) -> int:
        """The size of context past which a session is compacted."""
        room = self.window_tokens - self.reserve_tokens
        return min(room, self.max_trigger_tokens or room)

    def needs_compaction(self, context_tokens: int) -> bool:
        return context_tokens > self.trigger_tokens


def total_tokens(messages: Iterable[Message]) -> int:
    """An estimate."""
    return sum(message.tokens for message in messages)


def scale_of(counted_tokens: int, estimated_tokens: int) -> float:
    """What to multiply estimates by, given a provider's count of something that was estimated."""
    return min(max(counted_tokens / max(estimated_tokens, 1), 1), MAX_SCALE)


def budget_for(model: ModelInfo, agent: AgentConfig) -> Budget:
    """The budget of a model's window, as far as the agent's settings let it be used."""
    window = min(model.context_window, agent.context_tokens or model.context_window)
    is_chosen = model.window_is_configured or agent.context_tokens is not None
    return Budget.of(window, agent.compaction, is_chosen=is_chosen)
