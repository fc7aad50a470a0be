"""`turnkeeper console`."""

import sys
import webbrowser
from urllib.parse import urlencode

import click

from turnkeeper.cli.attaching import attach
from turnkeeper.cli.options import state_dir_option
from turnkeeper.cli.running import in_trio
from turnkeeper.cli.terminal import remark, say
from turnkeeper.config.load import load_config
from turnkeeper.config.schema import Config
from turnkeeper.errors import ConfigError, UnavailableError
from turnkeeper.protocol.discovery import find_gateway


@click.command("console")
@click.option("--open/--no-open", "opens", default=None, help="Default: open, from a terminal.")
@click.option("--session", metavar="KEY", help="The session to show.")
@state_dir_option
def command(opens: bool | None, session: str | None, state_dir: str | None) -> None:
    """Print a link to the gateway's console, and open it. The link holds the gateway's secret."""
    config = load_config(state_dir)
    if not config.gateway.control_ui.enabled:
        raise ConfigError("The console is turned off: gateway.controlUi.enabled is false.")
    _say_link(config, session, sys.stdout.isatty() if opens is None else opens)


@in_trio
async def _say_link(config: Config, session: str | None, opens: bool) -> None:
    async with attach(config) as client:  # So that a link is one that works.
        address = find_gateway(config)
        if not (client and address and address.credential):
            raise UnavailableError(
                "No gateway is running on this state directory. Start one: turnkeeper gateway"
            )
    # A browser sends no fragment, so the secret reaches no proxy's log.
    fields = {"token": address.credential.secret} | ({"session": session} if session else {})
    say(link := f"http{address.url.removeprefix('ws')}/#{urlencode(fields)}")
    if opens and not webbrowser.open(link):
        remark("No browser was found. Open the link yourself.")
