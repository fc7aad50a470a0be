"""`turnkeeper agents`."""

import click

from turnkeeper.cli.calling import call
from turnkeeper.cli.options import Target, confirm, json_option, state_dir_option, target_options
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.tables import counted
from turnkeeper.cli.terminal import print_json, say


@click.group("agents")
@state_dir_option
def command(state_dir: str | None) -> None:
    """Manage agents."""


@command.command("delete")
@click.argument("agent_id", metavar="ID")
@click.option("--force", is_flag=True, help="Do not ask first.")
@json_option
@target_options
@in_trio
async def delete(agent_id: str, force: bool, as_json: bool, target: Target) -> None:
    """Take an agent out of the config, and move its sessions and files to the trash."""
    confirm(f"Delete agent {agent_id} and its sessions?", force)
    params = {"agentId": agent_id, "deleteFiles": True}
    deleted = await call(target, "agents.delete", params, slow=True)
    if as_json:
        print_json(deleted)
        return
    say(f"Deleted agent {deleted['agentId']} and {counted(deleted['removedSessions'], 'session')}.")
    if trash := deleted.get("trash"):
        say(f"Its files are in {trash}")
    for backup in deleted["backups"]:
        say(f"The config as it was is in {backup}")
