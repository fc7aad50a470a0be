"""Where a context is cut, and how much room that leaves for the summary."""

from collections.abc import Sequence
from itertools import accumulate

import msgspec

from turnkeeper.compaction.budget import scale_of, total_tokens
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.job import Job, NothingToCompactError
from turnkeeper.errors import CompactionError
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    ToolResultMessage,
    UserMessage,
)

MIN_SUMMARY_TOKENS = 64
_SUMMARY_SHARE = 0.6  # Of what the tail leaves free. The rest is for the turns to come.
_ROOMY_SUMMARY_TOKENS = 2000


class Cut(msgspec.Struct, frozen=True, kw_only=True):
    """A plan. Its sizes are estimates: times `scale`, they are the provider's tokens."""

    leaving: Sequence[Message]
    """With their tool results whole."""
    kept: Sequence[Message]
    first_kept_entry_id: str | None
    scale: float
    fixed_tokens: int
    """The context afterwards, but for the summary's text."""
    replaced_tokens: int
    """The previous summary and `leaving`."""
    target_tokens: int
    """A summary within this leaves room for the conversation to go on."""
    fitting_tokens: int
    """The longest summary with which the context is small enough."""
    max_tokens: int
    """The longest summary that also makes the context smaller than it was."""


def plan_cut(job: Job) -> Cut:
    """Raises `CompactionError` if no summary could help."""
    budget, context = job.budget, job.context
    if job.overhead_tokens >= budget.window_tokens:
        raise CompactionError(
            f"The system prompt and tools take about {job.overhead_tokens} tokens, and the "
            f"model's window is {budget.window_tokens}. Shorten them, or use a larger model."
        )
    recent = fit_results(context.recent, budget)
    tails = list(accumulate((message.tokens for message in reversed(recent)), initial=0))[::-1]
    whole = job.overhead_tokens + total_tokens(context.messages)
    previous_tokens = whole - job.overhead_tokens - total_tokens(context.recent)
    sent = job.overhead_tokens + previous_tokens + tails[0]
    estimate = whole if job.tokens_before >= whole else sent  # Whichever of them was counted.
    scale = scale_of(job.tokens_before, estimate)
    room = free = int(budget.trigger_tokens / scale) - job.overhead_tokens
    if job.safeguard:
        room = min(room, int(budget.window_tokens * job.config.max_history_share / scale))

    at = _cut_point(recent, tails, min(_keep_tokens(job, tails[0], scale), room // 2))
    if (pending := _pending_step(job)) is not None and pending < at:
        # A step too large to keep is summarised as well, and its turn goes on from the summary.
        leaves_room = tails[pending] <= free - min(free // 3, _ROOMY_SUMMARY_TOKENS)
        is_all = pending == 0 and sent * scale <= budget.window_tokens
        if leaves_room or is_all or not job.mid_turn:
            at = pending

    wrapper_tokens = summary_tokens(".")
    fitting = free - tails[at] - wrapper_tokens
    replaced = previous_tokens + tails[0] - tails[at]
    unexplained = max(int(job.tokens_before / scale) - estimate, 0)
    shrinking = replaced + unexplained - wrapper_tokens - 1
    if shrinking <= 0 or (at == 0 and previous_tokens <= max(room // 2, 0)):
        raise NothingToCompactError("There is nothing to compact yet.")
    if fitting < MIN_SUMMARY_TOKENS and job.reason != "manual":
        raise CompactionError(
            f"No summary fits: of the {budget.trigger_tokens} tokens that a context may use, the "
            f"system prompt and tools take about {int(job.overhead_tokens * scale)} and the turn "
            f"in progress {int(tails[at] * scale)}."
        )
    if job.reason == "manual":  # Whoever asks for it is served by any gain.
        fitting = max(fitting, shrinking)
    return Cut(
        leaving=context.recent[:at],
        kept=recent[at:],
        first_kept_entry_id=context.recent_ids[at] if at < len(recent) else None,
        scale=scale,
        fixed_tokens=job.overhead_tokens + tails[at] + wrapper_tokens,
        replaced_tokens=replaced,
        target_tokens=max(int((room - tails[at]) * _SUMMARY_SHARE), MIN_SUMMARY_TOKENS),
        fitting_tokens=fitting,
        max_tokens=min(fitting, shrinking),
    )


def summary_tokens(text: str) -> int:
    """What a summary takes in a request, with the words that introduce it."""
    message = Entry("compaction", summary=text).for_model
    return message.tokens if message else 0


def _keep_tokens(job: Job, history_tokens: int, scale: float) -> int:
    keep = int(job.budget.keep_tokens / scale)
    if job.reason == "manual":
        return 0 if job.config.keep_recent_tokens is None else keep
    return min(keep, history_tokens // 2)  # Something must go, however short the history looks.


def _cut_point(messages: Sequence[Message], tails: Sequence[int], keep_tokens: int) -> int:
    """The start of the longest tail within `keep_tokens`. It is never a tool result."""
    starts = [
        at
        for at, message in enumerate(messages)
        if tails[at] <= keep_tokens and type(message) is not ToolResultMessage
    ]
    if not starts:
        return len(messages)
    turn = next((at for at in starts if type(messages[at]) is UserMessage), None)
    # Whole turns read better, and are worth up to half of the tail.
    return turn if turn is not None and tails[turn] * 2 >= tails[starts[0]] else starts[0]


def _pending_step(job: Job) -> int | None:
    """Where the last step starts, if a turn needs it or its tools may still be running."""
    messages, ids = job.context.recent, job.context.recent_ids
    if not messages or type(messages[-1]) is AssistantMessage:
        return None
    start = len(messages) - 1
    while type(messages[start]) is ToolResultMessage:
        start -= 1
    lacks_a_result = ids[start] in ids[start + 1 :]  # A stand-in has the id of its call's entry.
    return start if job.mid_turn or lacks_a_result else None
