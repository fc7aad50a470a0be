"""`turnkeeper cron`."""

import sys
from collections.abc import Callable
from typing import Any

import click
import trio

from turnkeeper.cli.calling import call, given, reach_or_fail, seconds_of
from turnkeeper.cli.exits import FAILED
from turnkeeper.cli.jobs import (
    DURATION,
    Fields,
    clearing_options,
    fields_of,
    job_options,
    with_arguments,
)
from turnkeeper.cli.jobviews import print_job, print_jobs, print_runs, with_status
from turnkeeper.cli.options import Target, json_option, state_dir_option, target_options
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.tables import moment, print_facts
from turnkeeper.cli.terminal import print_json, say
from turnkeeper.client import Client, NoAnswerError
from turnkeeper.clock import Clock

_ALIASES = {"create": "add", "update": "edit", "remove": "rm", "delete": "rm"}


class _Group(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _ALIASES.get(cmd_name, cmd_name))


@click.group("cron", cls=_Group)
@state_dir_option
def command(state_dir: str | None) -> None:
    """Manage scheduled jobs. They run while a gateway, or another runtime, does."""


def _subcommand(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Each takes `as_json` and `target`."""
    return lambda body: command.command(name)(json_option(target_options(in_trio(body))))


_job_id = click.argument("job_id", metavar="ID")


@_subcommand("add")
@click.argument("when", metavar="[SCHEDULE", required=False)
@click.argument("text", metavar="MESSAGE]", required=False)
@job_options
@click.option("--disabled", is_flag=True)
async def add(
    when: str | None, text: str | None, disabled: bool, as_json: bool, target: Target, **typed: Any
) -> None:
    """Add a job. SCHEDULE is a cron expression, "every 10m", or as for --at."""
    new = fields_of(with_arguments(typed, when, text), Clock().now_ms())
    for part, options in [
        ("name", "--name"),
        ("schedule", "--at, --every or --cron"),
        ("payload", "--message or --system-event"),
    ]:
        if part not in new:
            raise click.UsageError(f"A job needs {options}.")
    if "delivery" in new or new["payload"]["kind"] == "agentTurn":
        new["delivery"] = {"mode": "announce", **new.get("delivery", {})}
    _show(await call(target, "cron.add", {**new, "enabled": not disabled}), as_json)


@_subcommand("edit")
@_job_id
@job_options
@click.option("--enable/--disable", "enabled", default=None)
@clearing_options
async def edit(
    job_id: str, enabled: bool | None, as_json: bool, target: Target, **typed: Any
) -> None:
    """Change what is given of a job, and keep the rest."""
    job = await call(target, "cron.get", {"id": job_id})
    patch = fields_of(typed, Clock().now_ms(), job["schedule"]) | given(enabled=enabled)
    if not patch:
        raise click.UsageError("Give something to change.")
    await _update(target, job_id, patch, as_json)


@_subcommand("enable")
@_job_id
async def enable(job_id: str, as_json: bool, target: Target) -> None:
    """Put a job back on its schedule."""
    await _update(target, job_id, {"enabled": True}, as_json)


@_subcommand("disable")
@_job_id
async def disable(job_id: str, as_json: bool, target: Target) -> None:
    """Take a job off its schedule, and keep it."""
    await _update(target, job_id, {"enabled": False}, as_json)


@_subcommand("rm")
@_job_id
async def remove(job_id: str, as_json: bool, target: Target) -> None:
    """Remove a job."""
    removed = await call(target, "cron.remove", {"id": job_id})
    if as_json:
        print_json(removed)
    else:
        say(f"Removed {job_id}.")


@_subcommand("list")
@click.option("--all", "disabled_too", is_flag=True, help="Disabled jobs too.")
@click.option("--agent", metavar="ID", help="Only this agent's.")
async def list_(disabled_too: bool, agent: str | None, as_json: bool, target: Target) -> None:
    """List jobs, the next due first."""
    page = await call(target, "cron.list", given(includeDisabled=disabled_too, agentId=agent))
    if as_json:
        print_json(page | {"jobs": list(map(with_status, page["jobs"]))})
    else:
        print_jobs(page["jobs"], Clock().now_ms())


@_subcommand("show")
@_job_id
async def show(job_id: str, as_json: bool, target: Target) -> None:
    """Show a job."""
    _show(await call(target, "cron.get", {"id": job_id}), as_json)


@_subcommand("get")
@_job_id
async def get(job_id: str, as_json: bool, target: Target) -> None:
    """Print a job as JSON."""
    print_json(await call(target, "cron.get", {"id": job_id}))


@_subcommand("run")
@_job_id
@click.option("--due", is_flag=True, help="Only if it is due.")
@click.option("--wait", is_flag=True, help="Wait for it to end, and exit with 1 unless it is ok.")
@click.option("--wait-timeout", metavar="DURATION", type=DURATION, default="10m")
@click.option("--poll-interval", metavar="DURATION", type=DURATION, default="200ms")
async def run(
    job_id: str,
    due: bool,
    wait: bool,
    wait_timeout: int,
    poll_interval: int,
    as_json: bool,
    target: Target,
) -> None:
    """Run a job now, on the gateway."""
    async with reach_or_fail(target) as client:
        params = {"id": job_id, "mode": "due" if due else "force"}
        launch = await client.request("cron.run", params, timeout_seconds=seconds_of(target))
        ended = None
        if wait and (run_id := launch.get("runId")):
            with trio.move_on_after(wait_timeout / 1000):
                ended = await _logged(client, job_id, run_id, poll_interval / 1000)
            if ended is None:
                raise NoAnswerError(f"Run {run_id} has not ended yet. It goes on.")
    if as_json:
        print_json(
            launch | ({"completed": True, "status": ended["status"], "run": ended} if ended else {})
        )
    elif ended:
        print_runs([ended])
    else:
        say(
            f"Started run {launch['runId']}."
            if "runId" in launch
            else f"Not run: {launch['reason']}."
        )
    if (ended and ended["status"] != "ok") or launch.get("reason") == "already-running":
        sys.exit(FAILED)


@_subcommand("runs")
@click.option("--id", "job_id", metavar="ID", help="Only this job's.")
@click.option("--run-id", metavar="ID", help="Only this run.")
@click.option("--limit", type=click.IntRange(1, 200), default=50, help="Default: 50.")
async def runs(
    job_id: str | None, run_id: str | None, limit: int, as_json: bool, target: Target
) -> None:
    """List past runs, the newest first."""
    page = await call(target, "cron.runs", given(id=job_id, runId=run_id, limit=limit))
    if as_json:
        print_json(page)
    else:
        print_runs(page["entries"])


@_subcommand("status")
async def status(as_json: bool, target: Target) -> None:
    """Show the scheduler."""
    found = await call(target, "cron.status", {})
    if as_json:
        print_json(found)
        return
    print_facts(
        {
            "Scheduler": "enabled" if found["enabled"] else "disabled by cron.enabled",
            "Jobs": found["jobs"],
            "Next due": moment(found["nextWakeAtMs"]),
            "Stored in": found["storePath"],
        }
    )


async def _update(target: Target, job_id: str, patch: Fields, as_json: bool) -> None:
    _show(await call(target, "cron.update", {"id": job_id, "patch": patch}), as_json)


def _show(job: Fields, as_json: bool) -> None:
    if as_json:
        print_json(with_status(job))
    else:
        print_job(job)


async def _logged(client: Client, job_id: str, run_id: str, pause_seconds: float) -> Fields:
    while True:
        page = await client.call("cron.runs", id=job_id, runId=run_id)
        if entries := page["entries"]:
            return dict(entries[0])
        await trio.sleep(pause_seconds)
