"""Moving to another branch of the same transcript."""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.compaction.compact import compact
from turnkeeper.compaction.job import Job
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runtime.services.model_hooks import metered
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.work.setup import budget_for
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.rows import Row
from turnkeeper.tools.function import ToolContext
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import UserMessage

QUOTED_TOKENS = 1000
"""A branch this short is its own best summary."""


async def entry_that_moves(
    services: Services, key: str, row: Row, target_id: str, summary: str | bool
) -> Entry:
    """The entry that makes `target_id` the leaf: a `branch_summary`, or with none a `leaf`."""
    storage, entry_id = services.storage, services.clock.new_id()
    target = (await storage.tail(key, row, lambda tail: False, target_id)).entries
    if not target:
        raise InvalidRequestError(f"Session {key!r} has no entry {target_id!r}.")
    shared = {entry.id for entry in target}
    current = (await storage.tail(key, row, lambda tail: any(e.id in shared for e in tail))).entries
    if summary is True:
        summary = await _summarise(services, key, row, [e for e in current if e.id not in shared])
    if not summary:
        return Entry("leaf", entry_id, target_id=target_id)
    from_id = current[-1].id if current else target_id
    return Entry("branch_summary", entry_id, target_id, summary=summary, from_id=from_id)


async def _summarise(services: Services, key: str, row: Row, left: Sequence[Entry]) -> str:
    context, agent = Context.of(left), services.config.agents[agent_of(key)]
    tokens = sum(message.tokens for message in context.messages)
    if tokens <= QUOTED_TOKENS:
        return "\n".join(
            f"{'User' if isinstance(message, UserMessage) else 'Assistant'}: {message.text}"
            for message in context.messages
            if message.text
        )
    models = services.catalog.chain(agent, agent.compaction.model or row.chosen_model)
    job = Job(
        session_key=key,
        context=context,
        budget=budget_for(models[0].info, agent),
        config=replace(agent.compaction, keep_recent_tokens=None),
        reason="manual",
        models=metered(models, services.plugins, ToolContext(key, agent.id, ""), "summary"),
        overhead_tokens=0,
        tokens_before=tokens,
        plugins=services.plugins,
    )
    return (await compact(job)).text
