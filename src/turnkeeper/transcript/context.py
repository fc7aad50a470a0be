"""The part of a branch that a model still sees."""

from collections.abc import Collection, Sequence

import msgspec

from turnkeeper.transcript.background import ends_quiet_heartbeat
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.memo import cached_property
from turnkeeper.transcript.messages import AssistantMessage, Message
from turnkeeper.transcript.replay import Replay


class Size(msgspec.Struct, frozen=True):
    """How large the next request will be."""

    tokens: int
    counted: bool
    """Whether this rests on a provider's count, and not on an estimate alone."""


class Context(msgspec.Struct, frozen=True, dict=True):
    """A snapshot: the latest compaction, and the branch from the first entry that it kept."""

    entries: tuple[Entry, ...] = ()
    compaction: Entry | None = None

    @classmethod
    def of(cls, branch: Sequence[Entry]) -> "Context":
        compaction, start = _find_start(branch)
        return cls(tuple(branch[start or 0 :]), compaction)

    def extended(self, entries: Sequence[Entry]) -> "Context":
        branch = (*self.entries, *entries)
        if any(entry.type == "compaction" for entry in entries):
            return Context.of(branch)
        longer = Context(branch, self.compaction)
        if not self.is_new:
            vars(longer)["_replayed"] = self._replayed.extended(entries)
        return longer

    @property
    def is_new(self) -> bool:
        """Whether its messages have yet to be worked out, as when it was just read."""
        return "_replayed" not in vars(self)

    @property
    def leaf_id(self) -> str | None:
        return self.entries[-1].id if self.entries else None

    @property
    def summary(self) -> str | None:
        return self.compaction.summary if self.compaction else None

    @property
    def recent(self) -> Sequence[Message]:
        """The messages that no summary covers, with tool pairs repaired."""
        return self._replayed.messages

    @property
    def recent_ids(self) -> Sequence[str]:
        """The entry that each of `recent` came from."""
        return self._replayed.ids

    @property
    def tools_called(self) -> Collection[str]:
        """The names of the tools that have given a result in `recent`, and no error."""
        return self._replayed.tools_called

    @property
    def messages(self) -> Sequence[Message]:
        """What a model is sent: the summary, then `recent`."""
        summary = self.compaction and self.compaction.for_model
        return [summary, *self.recent] if summary else self.recent

    def size(self, overhead_tokens: int = 0) -> Size:
        """The provider's last count plus what followed, or else an estimate.

        A count from before the compaction describes a context that is gone. `overhead_tokens`
        stands for the system prompt and the tools, which a count already includes.
        """
        later, quiet_run_id = 0, None
        for entry in reversed(self.entries):
            if entry is self.compaction:
                break
            if ends_quiet_heartbeat(entry):
                quiet_run_id = entry.run_id
            if quiet_run_id and entry.run_id == quiet_run_id:
                continue  # It is not sent, and its counts are of requests that included it.
            message = entry.for_model
            usage = message.usage if isinstance(message, AssistantMessage) else None
            if message and usage and usage.prompt_tokens:
                return Size(usage.prompt_tokens + resent_tokens(message) + later, True)
            later += message.tokens if message else 0
        return Size(overhead_tokens + sum(message.tokens for message in self.messages), False)

    @cached_property
    def _replayed(self) -> Replay:
        if self.compaction is None:
            return Replay().extended(self.entries)
        # A signature covers all that came before its thinking, and a summary has replaced that.
        at = next(at for at, entry in enumerate(self.entries) if entry is self.compaction)
        kept = [entry.without_thinking or entry for entry in self.entries[:at]]
        return Replay().extended([*kept, *self.entries[at:]])


def covers_context(tail: Sequence[Entry]) -> bool:
    """Whether the end of a branch reaches back far enough to build its context."""
    compaction, start = _find_start(tail)
    return compaction is not None and start is not None and _keeps_from(compaction, tail[start])


def _find_start(branch: Sequence[Entry]) -> tuple[Entry | None, int | None]:
    for at in reversed(range(len(branch))):
        if (compaction := branch[at]).type == "compaction":
            kept = (i for i in reversed(range(at + 1)) if _keeps_from(compaction, branch[i]))
            return compaction, next(kept, at)
    return None, None


def _keeps_from(compaction: Entry, entry: Entry) -> bool:
    return entry.id == (compaction.first_kept_entry_id or compaction.id)


def resent_tokens(reply: Message) -> int:
    """What a reply adds to later prompts. Hidden reasoning counts as output, and is not resent."""
    counted = reply.usage.output if isinstance(reply, AssistantMessage) and reply.usage else 0
    return min(counted or reply.tokens, 2 * reply.tokens)


def has_unanswered_calls(branch: Sequence[Entry]) -> bool:
    """Whether the branch's context has a tool call with no result."""
    return bool(Replay().extended(Context.of(branch).entries).unanswered)


def with_doubt_of_open_calls(start: Sequence[Entry]) -> Sequence[Entry]:
    """The start of a branch, to go on from. A call with no result in it may have run since.

    An empty `branch_summary` tells later requests so, as it does after a navigation.
    """
    if not has_unanswered_calls(start):
        return start
    last = start[-1]
    mark = Entry(
        "branch_summary", f"{last.id}-cut", last.id, last.timestamp, summary="", from_id=last.id
    )
    return (*start, mark)
