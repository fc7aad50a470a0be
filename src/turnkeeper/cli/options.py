"""Options that several commands share."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import click

from turnkeeper.cli.terminal import plain


def _inherit(ctx: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """The value given nearest to the subcommand, at whichever level it was written."""
    if value is not None:
        if not value.strip():  # An unset shell variable must not select the default directory.
            raise click.BadParameter("it is empty.")
        ctx.meta["turnkeeper.state_dir"] = value
    return ctx.meta.get("turnkeeper.state_dir")


state_dir_option = click.option(
    "--state-dir",
    metavar="DIR",
    callback=_inherit,
    help="Where sessions and settings are. Default: $OPENCLAW_STATE_DIR, else ~/.turnkeeper.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
agent_option = click.option("--agent", metavar="ID", help="The agent, if not the default one.")


class Target(NamedTuple):
    """Which gateway a command talks to: that of the state directory, unless there is a `url`."""

    state_dir: str | None
    url: str | None = None
    token: str | None = None
    password: str | None = None
    timeout_ms: int | None = None


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` a `target`."""

    @click.option("--url", metavar="URL", help="Another gateway than the state directory's.")
    @click.option("--token", metavar="TOKEN", help="The gateway's token.")
    @click.option("--password", metavar="PASSWORD", help="The gateway's password.")
    @click.option(
        "--timeout",
        "timeout_ms",
        metavar="MS",
        type=click.IntRange(1, 2**31),
        help="How long to wait for the gateway's answer.",
    )
    @state_dir_option
    @wraps(command)
    def with_target(*args: Any, **options: Any) -> None:
        target = Target(*map(options.pop, Target._fields))
        command(*args, target=target, **options)

    return with_target


def confirm(question: str, force: bool) -> None:
    if not force:
        if not sys.stdin.isatty():
            raise click.UsageError("There is no terminal to confirm on. Add --force.")
        click.confirm(plain(question), abort=True, err=True)
