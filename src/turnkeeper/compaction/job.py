"""What a compaction is given, and what it gives back."""

from collections.abc import Sequence
from typing import Any

import msgspec

from turnkeeper.compaction.budget import Budget
from turnkeeper.compaction.finished import FinishedChunks
from turnkeeper.config.schema import CompactionConfig
from turnkeeper.errors import CompactionError
from turnkeeper.models.model import Model
from turnkeeper.plugins.registry import CompactionResult, Plugins, Reason
from turnkeeper.runs.waits import Wait
from turnkeeper.transcript.context import Context

__all__ = ["Job", "NothingToCompactError", "Reason", "Summary"]


class NothingToCompactError(CompactionError):
    """The context holds nothing that a summary could replace. No model was called."""


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """One compaction of one snapshot."""

    session_key: str
    context: Context
    budget: Budget
    config: CompactionConfig
    reason: Reason
    models: Sequence[Model]
    """The summariser, then its fallbacks."""
    overhead_tokens: int
    """The system prompt and the tools."""
    tokens_before: int
    """The size of the context with its overhead: the provider's count, where there is one."""
    focus: str | None = None
    agents_md: str = ""
    """Where `postCompactionSections` are looked up."""
    mid_turn: bool = False
    """A turn will carry on from the result, so it must end in something to answer."""
    recall_tool: str | None = None
    """The search tool that the summary should mention."""
    waits: Sequence[Wait] = ()
    """The calls whose outcome is still to come. The summary names them."""
    plugins: Plugins
    finished: FinishedChunks = msgspec.field(default_factory=FinishedChunks)
    """What earlier attempts have summarised already."""

    @property
    def safeguard(self) -> bool:
        return self.config.mode == "safeguard" or bool(self.config.provider)


class Summary(msgspec.Struct, frozen=True):
    """A finished summary, with the size of the context before and after it."""

    text: str
    first_kept_entry_id: str | None
    """`None` keeps nothing of the snapshot."""
    tokens_before: int
    tokens_after: int
    details: dict[str, Any]
    """To be stored with the entry: the next compaction reads it."""
    from_hook: bool

    def as_result(self, job: Job) -> CompactionResult:
        """What `after_compaction` hooks are given."""
        return CompactionResult(
            session_key=job.session_key,
            reason=job.reason,
            summary=self.text,
            tokens_before=self.tokens_before,
            tokens_after=self.tokens_after,
            first_kept_entry_id=self.first_kept_entry_id,
        )
