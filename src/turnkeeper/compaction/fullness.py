"""How full a session's context is. `/status`, the CLI and the console all show this one figure."""

import msgspec

from turnkeeper.compaction.budget import budget_for
from turnkeeper.config.schema import AgentConfig
from turnkeeper.models.model import ModelInfo
from turnkeeper.sessions.rows import Row


class Fullness(msgspec.Struct, frozen=True, rename="camel"):
    """The size of a context after its last message, and the window that it has to fit."""

    tokens: int
    is_counted: bool
    """False for an estimate."""
    model: str
    """The session's model, or the fallback that is answering in its place."""
    window_tokens: int
    trigger_tokens: int


def fullness_of(row: Row, model: ModelInfo, agent: AgentConfig) -> Fullness:
    """`model` is the one that would be asked first. This needs no transcript."""
    budget = budget_for(model, agent)
    ref, window = model.ref, budget.window_tokens
    if row.fallback and row.fallback.failed == ref and row.context_tokens:
        ref, window = row.fallback.answered, row.context_tokens
    tokens = row.used_tokens or row.total_tokens or 0
    return Fullness(tokens, bool(row.total_tokens_fresh), ref, window, budget.trigger_tokens)
