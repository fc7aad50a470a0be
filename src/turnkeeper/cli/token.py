"""`turnkeeper token`."""

import time

import click

from turnkeeper.cli.calling import call, given
from turnkeeper.cli.options import Target, json_option, state_dir_option, target_options
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.tables import moment, print_table, relative
from turnkeeper.cli.terminal import print_json, remark, say
from turnkeeper.config.units import Duration


@click.group("token")
@state_dir_option
def command(state_dir: str | None) -> None:
    """Manage the tokens with which end users reach their own sessions."""


@command.command("create")
@click.option("--sessions", required=True, metavar="PATTERN", help="A key; * stands for any text.")
@click.option("--expires", metavar="DURATION", type=Duration.parse, help="Such as 12h or 30d.")
@click.option("--sender", metavar="ID", help="Who its messages are from, as tools are told.")
@click.option("--name", help="The sender's name.")
@json_option
@target_options
@in_trio
async def create(
    sessions: str,
    expires: Duration | None,
    sender: str | None,
    name: str | None,
    as_json: bool,
    target: Target,
) -> None:
    """Print a token that may send, abort, read and subscribe in these sessions, and no more."""
    if name and not sender:
        raise click.UsageError("--name goes with --sender.")
    params = given(
        sessions=sessions,
        expiresInMs=None if expires is None else round(expires * 1000),
        sender=given(id=sender, name=name) or None,
    )
    made = await call(target, "tokens.create", params)
    if as_json:
        print_json(made)
        return
    say(made["secret"])
    token = made["token"]
    remark(f"Token {token['id']} reaches {token['sessions']}. It is not shown again.")


@command.command("list")
@json_option
@target_options
@in_trio
async def list_tokens(as_json: bool, target: Target) -> None:
    """List the tokens, without their secrets."""
    listed = await call(target, "tokens.list", {})
    if as_json:
        print_json(listed)
        return
    now_ms = time.time() * 1000
    rows = [
        (
            t["id"],
            t["sender"]["id"],
            moment(t["createdAt"]),
            relative(t["expiresAt"], now_ms),
            t["sessions"],
        )
        for t in listed["tokens"]
    ]
    print_table(("Id", "Sender", "Created", "Expires", "Sessions"), rows)


@command.command("revoke")
@click.argument("token_id", metavar="ID")
@target_options
@in_trio
async def revoke(token_id: str, target: Target) -> None:
    """End a token, and close its connections."""
    await call(target, "tokens.revoke", {"id": token_id})
    say(f"Revoked token {token_id}.")
