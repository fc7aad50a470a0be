"""`turnkeeper import`"""

import json

import click
import msgspec
import trio

from turnkeeper.admin.openclaw.importer import import_state
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.terminal import one_line, say


@click.command("import")
@click.argument("source", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@state_dir_option
@json_option
def command(source: str, state_dir: str | None, as_json: bool) -> None:
    """Copy the sessions, config and workspace of the OpenClaw state directory DIR.

    OpenClaw may keep running. Nothing in DIR changes, and nothing here is overwritten.
    """
    done = trio.run(import_state, source, state_dir)
    if as_json:
        say(json.dumps(msgspec.to_builtins(done), indent=2))
        return
    say(
        f"Copied {done.sessions} session(s), {done.files} file(s) and {done.cron_jobs} cron "
        f"job(s) into {done.state_dir}."
    )
    if done.already_here:
        say(f"{done.already_here} session(s) were here already, and stay as they are.")
    absent = [f"{kind}: {', '.join(names)}" for kind, names in done.not_running.items()]
    sections = {"Will not run here": absent, "Good to know": done.notes, "To do": done.problems}
    for title, lines in sections.items():
        if lines:
            say(f"\n{title}:")
        for line in lines:
            say(f"  {one_line(line)}")
