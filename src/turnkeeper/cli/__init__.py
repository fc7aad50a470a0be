"""The turnkeeper command. Each subcommand is the `command` of one module, loaded when it runs."""

from importlib import import_module
from typing import Any

import click

from turnkeeper import __version__
from turnkeeper.cli.exits import explaining
from turnkeeper.cli.options import state_dir_option

# Name: (module, help). The help is here so that `--help` imports none of the modules.
COMMANDS = {
    "chat": ("chat", "Talk to an agent."),
    "gateway": ("gateway", "Serve the runtime to WebSocket clients."),
    "doctor": ("doctor", "Check a state directory, and repair it."),
    "import": ("import_", "Copy OpenClaw's sessions and settings."),
    "chaos": ("chaos", "Crash a simulated runtime and check that nothing is lost."),
}


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{COMMANDS[cmd_name][0]}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        with explaining():
            return super().invoke(ctx)


@click.group("turnkeeper", cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="turnkeeper", message="%(prog)s %(version)s")
@state_dir_option
def main(state_dir: str | None) -> None:
    """Keeps model conversations alive through crashes and past every context window."""
