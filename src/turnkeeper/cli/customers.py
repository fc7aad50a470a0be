"""`turnkeeper export` and `turnkeeper erase`, of a key, a pattern or a person."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import click

from turnkeeper.cli.calling import call, given, reach, seconds_of
from turnkeeper.cli.options import Target, confirm, json_option, target_options
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import counted
from turnkeeper.cli.terminal import one_line, plain, print_json, remark, say

_NAMED_SESSIONS = 10


@click.command("export")
@click.argument("what")
@click.option(
    "--format",
    "format_",
    type=click.Choice(["json", "markdown"]),
    default="json",
    help="Default: json.",
)
@target_options
@in_trio
async def export(what: str, format_: str, target: Target) -> None:
    """Print all that is held on WHAT: a key, a pattern such as 'web:u17:*', or a person."""

    def write(text: str) -> None:
        sys.stdout.buffer.write((plain(text) if sys.stdout.isatty() else text).encode())
        sys.stdout.buffer.flush()

    async with reach(target) as client:
        cursor, seconds = None, seconds_of(target, math.inf)
        while client:
            params = given(what=what, format=format_, cursor=cursor)
            page = await client.request("customers.export", params, timeout_seconds=seconds)
            write(page["text"])
            if not (cursor := page.get("cursor")):
                return
    from turnkeeper.runtime.opening import open_runtime

    async with open_runtime(config=load_settings(target.state_dir), resume=False) as runtime:
        document = await runtime._customers._open_export(
            what, "json" if format_ == "json" else "markdown"
        )
        while not document.is_done:
            write(await document.next_page())


@click.command("erase")
@click.argument("what")
@click.option("--force", is_flag=True, help="Do not ask first.")
@json_option
@target_options
@in_trio
async def erase(what: str, force: bool, as_json: bool, target: Target) -> None:
    """Remove for good all that `export` prints of WHAT: a key, a pattern or a person."""
    if not force:
        held = await call(target, "customers.find", {"what": what}, slow=True)
        sessions = held["sessions"]
        for key in sessions[:_NAMED_SESSIONS]:
            remark(f"  {one_line(key)}")
        found = f"{counted(len(sessions), 'session')} and {counted(len(held['tokens']), 'token')}"
        confirm(f"Erase {found}? This cannot be undone.", force)
    erased = await call(target, "customers.erase", {"what": what}, slow=True)
    if as_json:
        print_json(erased)
        return
    counts = (
        counted(len(erased["sessions"]), "session"),
        counted(erased["removedFiles"], "file"),
        counted(erased["revokedTokens"], "token"),
        counted(erased["unlinkedChats"], "link"),
    )
    say(f"Erased {', '.join(counts[:-1])} and {counts[-1]}.")
    say_others(erased)


def say_others(erased: Mapping[str, Any]) -> None:
    """Name the other sessions and archives that an erasure took along, or left."""
    for heading, names in [
        ("These sessions of its sub-agents were erased too:", erased.get("subagents")),
        ("These were forked from it, may hold a copy, and were not erased:", erased["forks"]),
        ("These archives do not say whose they are, and were kept:", erased["unattributed"]),
    ]:
        if names:
            say("\n  ".join([heading, *map(one_line, names)]))
