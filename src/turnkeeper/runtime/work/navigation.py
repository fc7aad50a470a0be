"""The work of a run that moves its session to another branch of the same transcript."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.compaction.budget import budget_for
from turnkeeper.compaction.compact import compact
from turnkeeper.compaction.job import Job
from turnkeeper.errors import InvalidRequestError, UnavailableError
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runs.work import Navigate
from turnkeeper.runtime.actor.ports import TurnPort
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.work.setup import callable_models
from turnkeeper.storage.format.lines import OWNER
from turnkeeper.tools.context import ToolContext
from turnkeeper.transcript.context import Context, covers_context, has_unanswered_calls
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import UserMessage

QUOTED_TOKENS = 1000
"""A branch this short is its own best summary."""
ATTEMPTS = 3


async def navigate(port: TurnPort, work: Navigate) -> Outcome:
    """If a note is added while the summary is written, the summary is written again."""
    for _ in range(ATTEMPTS):
        await port.lock()
        leaf_id = port.context.leaf_id
        entry = await _entry_that_moves(port.session, port.run.record.entry_id, work)
        if await port.change_branch(entry, leaf_id):
            return Outcome("reply", message_id=entry.id)
    raise UnavailableError("The conversation kept changing while its summary was written.")


async def _entry_that_moves(session: SessionView, entry_id: str, work: Navigate) -> Entry:
    """The entry that makes the target the leaf: a `branch_summary`, or with none a `leaf`.

    A move into the middle of a message's tool calls always leaves a `branch_summary`, if need be an
    empty one. It is how later requests know that the calls without a result may well have run.
    """
    storage, key, row = session.storage, session.key, session.row_or_new()
    target_id, summary = work.target_id, work.summary
    target = (await storage.tail(key, row, lambda tail: False, target_id)).entries
    if not target:
        raise InvalidRequestError(f"Session {key!r} has no entry {target_id!r}.")
    current = Context.of((await storage.tail(key, row, covers_context)).entries)
    if summary is True:
        summary = await _summarise(session, _left_behind(current, target))
    elif earlier := await _summary_before_copies(session, target):
        summary = f"{summary or ''}\n\nWhat came before all the messages above: {earlier}".lstrip()
    if not (summary or has_unanswered_calls(target)):
        return Entry("leaf", entry_id, target_id=target_id)
    from_id = current.leaf_id or target_id
    return Entry("branch_summary", entry_id, target_id, summary=summary or "", from_id=from_id)


async def _summary_before_copies(session: SessionView, branch: Sequence[Entry]) -> str | None:
    """The summary that a branch lacks if it ends among the entries of a fork or a rotation.

    Those are copied ahead of the summary of what came before them.
    """
    data = branch[0].data if branch[0].custom_type == OWNER else None
    last_copy = data.get("copiedUntil") if isinstance(data, dict) else None
    ids = {entry.id for entry in branch}
    if not isinstance(last_copy, str) or last_copy in ids:
        return None
    tail = await session.storage.tail(session.key, session.row_or_new(), covers_context, last_copy)
    copies = Context.of(tail.entries)
    is_among_them = any(entry.id == branch[-1].id for entry in copies.entries)
    if is_among_them and copies.compaction and copies.compaction.id not in ids:
        return copies.summary
    return None


def _left_behind(current: Context, target: Sequence[Entry]) -> Context:
    """What the target's branch lacks, with all of it that a compaction has kept word for word."""
    shared, compaction = {entry.id for entry in target}, current.compaction
    entries = tuple(entry for entry in current.entries if entry.id not in shared)
    return Context(entries, None if compaction and compaction.id in shared else compaction)


async def _summarise(session: SessionView, context: Context) -> str:
    agent, services = session.agent, session.services
    tokens = sum(message.tokens for message in context.messages)
    if tokens <= QUOTED_TOKENS:
        return "\n".join(
            f"{'User' if isinstance(message, UserMessage) else 'Assistant'}: {message.text}"
            for message in context.messages
            if message.text
        )
    chosen = agent.compaction.model or session.row_or_new().chosen_model
    models = services.catalog.chain(agent, chosen)
    job = Job(
        session_key=session.key,
        context=context,
        budget=budget_for(models[0].info, agent),
        config=replace(agent.compaction, keep_recent_tokens=None),
        reason="manual",
        models=callable_models(
            session, Request(text=""), models, ToolContext(session.key, agent.id, ""), "summary"
        ),
        overhead_tokens=0,
        tokens_before=tokens,
        plugins=services.plugins,
    )
    return (await compact(job)).text
