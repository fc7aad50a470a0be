"""`turnkeeper sessions`: the list, and the way to its subcommands."""

from pathlib import Path
from typing import Any

import click
import trio
from click.core import ParameterSource
from msgspec.structs import replace

from turnkeeper.cli.lazy import LazyGroup
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.rows import newest, print_rows, reading, views
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.selecting import agent_ids, store_options
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import counted
from turnkeeper.cli.terminal import print_json, remark, say
from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.listing import Listing, Query
from turnkeeper.storage.files.lifecycle import read_files
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.table import RowTable, parse_store, select_rows

SUBCOMMANDS = {
    "show": ("session:show", "Show a session and its last messages."),
    "search": ("session:search", "Search all that a session has ever said."),
    "compact": ("session:compact", "Summarise a session's context now."),
    "erase": ("session:erase", "Remove every trace of a session, for good."),
    "cleanup": ("cleanup", "Apply the limits of session.maintenance now."),
}


def _limit(typed: str) -> int | None:
    if typed.strip().lower() == "all":
        return None
    if not typed.strip().isdecimal() or int(typed) < 1:
        raise ValueError("it is a number from 1, or all.")
    return int(typed)


@click.group("sessions", cls=LazyGroup, table=SUBCOMMANDS, invoke_without_command=True)
@store_options
@click.option(
    "--active",
    metavar="MINUTES",
    type=click.IntRange(1),
    help="Only those updated this recently.",
)
@click.option("--limit", metavar="N|all", type=_limit, default="100", help="Default: 100.")
@json_option
@state_dir_option
@click.pass_context
def command(ctx: click.Context, /, **options: Any) -> None:
    """List sessions, the last updated first. This only reads, and needs no gateway."""
    if not (name := ctx.invoked_subcommand):
        _list(**options)
        return
    # An option before the subcommand is the subcommand's. Ignoring one could erase the wrong thing.
    assert isinstance(ctx.command, click.Group)
    subcommand = ctx.command.get_command(ctx, name)
    known = {param.name for param in subcommand.params} if subcommand else set()
    typed = {}
    for param in ctx.command.params:
        if ctx.get_parameter_source(param.name) is ParameterSource.COMMANDLINE:
            if param.name not in known:
                raise click.UsageError(f"{param.opts[0]} does not go with {name}.")
            typed[param.name] = options[param.name]
    ctx.default_map = {name: typed}


@in_trio
async def _list(
    agent: str | None,
    all_agents: bool,
    store: Path | None,
    active: int | None,
    limit: int | None,
    as_json: bool,
    state_dir: str | None,
) -> None:
    config, now_ms = load_settings(state_dir), Clock().now_ms()
    chosen = agent_ids(config, agent, all_agents, store)
    query = Query(updated_since=now_ms - active * 60_000 if active else None, limit=limit)
    if store:
        owner, table = await _read_store(config, store)

        async def select(query: Query) -> Listing:
            return select_rows({owner: table}, query)

        paths, (listed, total) = {owner: str(store)}, await newest(select, query)
    else:
        async with reading(config) as storage:
            paths = {name: storage.location(name) for name in chosen}
            listed, total = await newest(storage.select, replace(query, agent_ids=chosen))
    rows = views(listed, config, now_ms)
    if as_json:
        stores = [{"agentId": name, "path": path} for name, path in paths.items()]
        many = {"path": None, "stores": stores, "allAgents": True}
        print_json(
            {
                **(many if all_agents else {"path": stores[0]["path"]}),
                "count": len(rows),
                "totalCount": total,
                "limitApplied": limit,
                "hasMore": len(rows) < total,
                "activeMinutes": active,
                "sessions": rows,
            }
        )
    elif not rows:
        recently = f" updated in the last {counted(active, 'minute')}" if active else ""
        say(f"No sessions{recently} in {', '.join(paths.values())}.")
    else:
        print_rows(rows, now_ms)
        if len(rows) < total:
            remark(f"The newest {len(rows):,} of {total:,}. For the rest, add --limit all.")


async def _read_store(config: Config, path: Path) -> tuple[str, RowTable]:
    """One of the state directory's own stores is read with the changes that it is still owed."""
    for name in config.agents:
        if await trio.Path(Layout(config.state_dir).store(name)).resolve() == trio.Path(path):
            async with read_files(config, Clock(), Disk()) as storage:
                return name, storage.tables().get(name, RowTable({}))
    try:
        data = await trio.Path(path).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"Cannot read {path}: {error.strerror}.") from None
    return config.default_agent_id, RowTable(parse_store(data, str(path)))
