"""`turnkeeper waits`."""

import json
import time
from typing import Any

import click

from turnkeeper.cli.calling import call, given
from turnkeeper.cli.options import Target, json_option, state_dir_option, target_options
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.tables import print_facts, print_table, relative
from turnkeeper.cli.terminal import print_json, say
from turnkeeper.protocol.params.waits import MAX_PAGE

_wait_argument = click.argument("wait_id", metavar="ID")
_by_option = click.option("--by", metavar="NAME", help="Who decides. The wait records it.")


@click.group("waits")
@state_dir_option
def command(state_dir: str | None) -> None:
    """List and settle the tool calls that await an approval or a result.

    With no gateway running, a decision is stored, and a program's tool runs when that program
    next starts.
    """


@command.command("list")
@click.option("--session", metavar="KEY", help="Only this session's.")
@json_option
@target_options
@in_trio
async def list_waits(session: str | None, as_json: bool, target: Target) -> None:
    """List the open waits, oldest first."""
    waits, after = [], None
    while True:
        params = given(sessionKey=session, after=after, limit=MAX_PAGE)
        page = await call(target, "waits.list", params)
        waits += page["waits"]
        if not (after := page.get("nextAfter")):
            break
    if as_json:
        print_json({"waits": waits})
    elif waits:
        now_ms = time.time() * 1000
        rows = [
            (w["id"], _awaited(w), w["sessionKey"], relative(w["expiresAt"], now_ms), _call(w))
            for w in waits
        ]
        print_table(("Id", "Awaits", "Session", "Expires", "Call"), rows)
    else:
        say("Nothing is waiting.")


@command.command("show")
@_wait_argument
@json_option
@target_options
@in_trio
async def show(wait_id: str, as_json: bool, target: Target) -> None:
    """Show one wait with all of its arguments, which the list may cut short."""
    wait = (await call(target, "waits.get", {"id": wait_id}))["wait"]
    if as_json:
        print_json(wait)
        return
    print_facts(
        {
            "Status": wait["status"],
            "Awaits": _awaited(wait),
            "Session": wait["sessionKey"],
            "Sender": (wait["sender"] or {}).get("id"),
            "Call": _call(wait),
            "Decided by": wait["decidedBy"],
            "Reason": wait["reason"],
            "Ran": ("yes" if wait["ran"] else "no") if wait["status"] == "approved" else None,
        }
    )


@command.command("approve")
@_wait_argument
@_by_option
@target_options
@in_trio
async def approve(wait_id: str, by: str | None, target: Target) -> None:
    """Let a call run, with the arguments that it shows."""
    await _settle(target, "approve", given(id=wait_id, by=by))


@command.command("deny")
@_wait_argument
@click.option("--reason", help="The model is told this, and may repeat it.")
@_by_option
@target_options
@in_trio
async def deny(wait_id: str, reason: str | None, by: str | None, target: Target) -> None:
    """Refuse a call, or report that its job has failed."""
    await _settle(target, "deny", given(id=wait_id, reason=reason, by=by))


@command.command("resolve")
@_wait_argument
@click.argument("result")
@_by_option
@target_options
@in_trio
async def resolve(wait_id: str, result: str, by: str | None, target: Target) -> None:
    """Give a deferred call its result. The model reads RESULT as it is, be it text or JSON."""
    await _settle(target, "resolve", given(id=wait_id, result=result, by=by))


async def _settle(target: Target, verb: str, params: dict[str, object]) -> None:
    wait = (await call(target, f"waits.{verb}", params, slow=True))["wait"]
    say(f"{wait['id']} is {wait['status']}.")


def _awaited(wait: dict[str, Any]) -> str:
    return str(wait["approver"] or "result")


def _call(wait: dict[str, Any]) -> str:
    return f"{wait['tool']}({json.dumps(wait['arguments'], ensure_ascii=False)})"
