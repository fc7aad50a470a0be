"""`sessions.usage`."""

from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import usage


async def sessions_usage(call: Call, params: usage.Usage) -> Json:
    """Sum the [usage ledger](usage.md). Days are `YYYY-MM-DD` in UTC, and both ends count.

    Gives `{by, total, groups, hasMore}`. The total and each group are `{name, calls, input, output,
    cacheRead, cacheWrite, tokens, estimatedTokens, costUsd}`.
    """
    report = await call.runtime.usage(
        params.by,
        session=params.key,
        sender=params.sender,
        agent=params.agent_id,
        model=params.model,
        since=params.since,
        until=params.until,
        days=params.days,
        limit=params.limit,
    )
    return {
        "by": params.by,
        "total": report.total,
        "groups": report.groups,
        "hasMore": report.has_more,
    }
