"""`turnkeeper sessions cleanup`."""

from pathlib import Path
from typing import Any

import click
import msgspec

from turnkeeper.admin.cleanup import cleanup_store, preview_cleanup
from turnkeeper.cli.calling import call, given
from turnkeeper.cli.options import Target, json_option, state_dir_option
from turnkeeper.cli.rows import reading
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.selecting import agent_ids, store_options
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import counted, print_table
from turnkeeper.cli.terminal import print_json, say
from turnkeeper.runtime.background.maintenance.sweep import Artifacts, DiskBudget, Report

_REASONS = {
    "missing": "its transcript is missing",
    "probe": "an old model probe",
    "age": "too old",
    "cap": "over maxEntries",
    "budget": "over maxDiskBytes",
}


@click.command("cleanup")
@store_options
@click.option("--dry-run", is_flag=True, help="List what would go, and change nothing.")
@click.option("--enforce", is_flag=True, help="Apply the limits even in warn mode.")
@click.option("--active-key", metavar="KEY", help="A session to spare.")
@click.option("--fix-missing", is_flag=True, help="Also remove rows that have no transcript.")
@json_option
@state_dir_option
@in_trio
async def command(
    agent: str | None,
    all_agents: bool,
    store: Path | None,
    dry_run: bool,
    enforce: bool,
    active_key: str | None,
    fix_missing: bool,
    as_json: bool,
    state_dir: str | None,
) -> None:
    """Apply the limits of session.maintenance now."""
    config = load_settings(state_dir)
    chosen = agent_ids(config, agent, all_agents, store)
    how: dict[str, Any] = {"enforce": enforce, "active_key": active_key, "fix_missing": fix_missing}
    if store:
        reports = [await cleanup_store(store, config, dry_run=dry_run, **how)]
    elif dry_run:
        async with reading(config) as storage:
            reports = list(await preview_cleanup(storage, agent_ids=chosen, **how))
    else:
        params = given(enforce=enforce, activeKey=active_key, fixMissing=fix_missing)
        params |= {"allAgents": True} if all_agents else {"agent": chosen[0]}
        answer = await call(Target(state_dir), "sessions.cleanup", params, slow=True)
        reports = msgspec.convert(answer.get("stores", [answer]), list[Report])
    if not as_json:
        for report in reports:
            _print(report)
    elif len(stores := msgspec.to_builtins(reports)) == 1:
        print_json(stores[0])
    else:
        mode = reports[0].mode
        print_json({"allAgents": True, "mode": mode, "dryRun": dry_run, "stores": stores})


def _print(report: Report) -> None:
    for heading, planned in (("Session", report.planned_rows), ("File", report.planned_files)):
        if planned:
            print_table([heading, "Why"], ((name, _REASONS[why]) for name, why in planned.items()))
            say()
    sessions = counted(report.before_count, "session")
    if not report.would_mutate:
        say(f"{report.store_path}: nothing to remove among {sessions}.")
        return
    removals: list[Artifacts | DiskBudget] = [
        report.unreferenced_artifacts,
        *filter(None, [report.disk_budget]),
    ]
    files = counted(sum(each.removed_files for each in removals), "file")
    freed = counted(sum(each.freed_bytes for each in removals), "byte")
    verb, gone = (
        "removed" if report.applied else "would remove",
        report.before_count - report.after_count,
    )
    say(f"{report.store_path}: {verb} {gone:,} of {sessions}, and {files} ({freed}).")
    if report.repaired:
        verb = "Pointed" if report.applied else "Would point"
        say(f"{verb} {counted(report.repaired, 'session')} at a transcript that was found.")
    if report.mode == "warn":
        say("session.maintenance.mode is warn, so nothing goes unless you add --enforce.")
