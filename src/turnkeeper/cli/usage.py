"""`turnkeeper usage`."""

from datetime import datetime
from typing import get_args

import click
import msgspec

from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.rows import reading
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import print_table
from turnkeeper.cli.terminal import print_json, remark, say
from turnkeeper.runs.usage import Grouping, Spend, UsageFilters, dollars, query_of

_DAY = click.DateTime(["%Y-%m-%d"])


@click.command("usage")
@click.option("--by", type=click.Choice(get_args(Grouping)), default="day", show_default=True)
@click.option("--session", metavar="KEY", help="Only this session's calls.")
@click.option("--sender", metavar="NAME", help="Only this sender's: an id, or channel:id.")
@click.option("--agent", metavar="ID", help="Only this agent's.")
@click.option("--model", metavar="PROVIDER/MODEL", help="Only this model's.")
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last day, in UTC.")
@click.option("--days", type=click.IntRange(1), metavar="N", help="The last N days; 1 is today.")
@click.option("--limit", type=click.IntRange(0), default=50, help="List this many; 0 lists all.")
@json_option
@state_dir_option
@in_trio
async def command(
    *,
    by: Grouping,
    session: str | None,
    sender: str | None,
    agent: str | None,
    model: str | None,
    since: datetime | None,
    until: datetime | None,
    days: int | None,
    limit: int,
    as_json: bool,
    state_dir: str | None,
) -> None:
    """Show the tokens and the cost of model calls. It needs no gateway, and is safe beside one."""
    config = load_settings(state_dir)
    filters = UsageFilters(
        session=session,
        sender=sender,
        agent=agent,
        model=model,
        since=since.date() if since else None,
        until=until.date() if until else None,
        days=days,
        limit=limit or None,
    )
    query = query_of(config, by, filters)
    async with reading(config) as storage:
        report = await storage.usage.report(query)
    if as_json:
        print_json({"by": by, **msgspec.to_builtins(report)})
        return
    if not report.groups:
        say("No model calls are recorded for that.")
        return
    rows = [_cells(group.name or "(none)", group) for group in report.groups]
    headings = (by.title(), "Calls", "Input", "Output", "Cache read", "Cache write", "Cost")
    print_table(headings, [*rows, _cells("Total", report.total)])
    if report.has_more:
        remark(f"The total covers more than these {limit}. To list all, add --limit 0.")
    if estimated := report.total.estimated_tokens:
        remark(f"{estimated:,} of the tokens are estimates, as the provider gave no count.")


def _cells(name: str, spend: Spend) -> list[str]:
    counts = (spend.calls, spend.input, spend.output, spend.cache_read, spend.cache_write)
    return [name, *(f"{count:,}" for count in counts), dollars(spend.cost_usd)]
