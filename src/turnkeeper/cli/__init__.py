"""The turnkeeper command. Each subcommand is the `command` of one module, loaded when it runs."""

import gc
import sys
from importlib import import_module
from typing import Any

import click

from turnkeeper import __version__
from turnkeeper.cli.exits import explaining
from turnkeeper.cli.lazy import LazyGroup
from turnkeeper.cli.options import state_dir_option

# Name: (module, help). The help is here so that `--help` imports none of the modules.
COMMANDS = {
    "chat": ("chat", "Talk to an agent."),
    "gateway": ("gateway", "Serve the runtime over WebSocket and HTTP, or call a gateway."),
    "console": ("console", "Open the gateway's console in a browser."),
    "status": ("status", "Show the gateway, the agents and the last sessions."),
    "sessions": ("sessions", "List, show, search, compact, erase and clean up sessions."),
    "export": ("customers:export", "Print all that is held on a session, a pattern or a person."),
    "erase": ("customers:erase", "Remove all that for good."),
    "usage": ("usage", "Show the tokens and the cost of model calls."),
    "waits": ("waits", "List, approve, deny and resolve the tool calls that wait."),
    "cron": ("cron", "Manage scheduled jobs."),
    "agents": ("agents", "Delete an agent."),
    "token": ("token", "Make, list and revoke tokens for end users."),
    "logs": ("logs", "Print the gateway's log."),
    "doctor": ("doctor", "Check a state directory, and repair it."),
    "backup": ("backup", "Write the state directory to one file, beside a running gateway."),
    "restore": ("restore", "Unpack a back-up into a new state directory."),
    "import": ("import_", "Copy OpenClaw's sessions and settings."),
    "migrate": ("migrate", "Copy all sessions to PostgreSQL, or back to files."),
    "chaos": ("chaos", "Crash a simulated runtime and check that nothing is lost."),
}


_GC_THRESHOLD = 100_000


class _Main(LazyGroup):
    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run as the whole process. Most of its objects are modules and rows, and not garbage."""
        gc.set_threshold(_GC_THRESHOLD)
        try:
            return super().__call__(*args, **options)
        finally:
            gc.freeze()  # Spares the collections that Python makes as it exits.
            # Python still clears the globals of any module that is referred to. Without that, a
            # file that an app or a plugin has left open would not be flushed.
            ours = {*sys.stdlib_module_names, "turnkeeper", "trio", "click", "rich"}
            modules = sys.modules.copy().items()
            self._kept = [each for name, each in modules if name.partition(".")[0] not in ours]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = super().get_command(ctx, cmd_name)
        if cmd_name == "gateway" and isinstance(command, click.Group):
            command.add_command(import_module(f"{__name__}.call").command)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with explaining():
            return super().invoke(ctx)


@click.group(
    "turnkeeper",
    cls=_Main,
    table=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="turnkeeper", message="%(prog)s %(version)s")
@state_dir_option
def main(state_dir: str | None) -> None:
    """Keeps model conversations alive through crashes and past every context window."""
