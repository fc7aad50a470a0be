"""`turnkeeper doctor`"""

import json
import sys
from functools import partial

import click
import msgspec
import trio

from turnkeeper.admin.doctor import examine
from turnkeeper.cli.exits import FAILED
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.terminal import one_line, say


@click.command("doctor")
@click.option("--fix", is_flag=True, help="Repair what can be repaired, and keep backups.")
@click.option("--database", metavar="URL", help="Check this database. Default: storage.url.")
@state_dir_option
@json_option
def command(fix: bool, database: str | None, state_dir: str | None, as_json: bool) -> None:
    """Check a state directory and its database. Exits with 1 while something is wrong.

    Before you go back to OpenClaw, stop Turnkeeper and run this with --fix.
    """
    if database is not None and not database.strip():  # As an unset shell variable is.
        raise click.BadParameter("it is empty.", param_hint="--database")
    findings = trio.run(partial(examine, state_dir, fix=fix, database=database))
    left = {finding.status for finding in findings} & {"fixable", "problem"}
    if as_json:
        say(json.dumps({"ok": not left, "findings": msgspec.to_builtins(findings)}, indent=2))
    else:
        for finding in findings:
            say(f"{finding.status:<8} {one_line(finding.message)}")
            for detail in finding.details:
                say(f"           {one_line(detail)}")
            if finding.backup:
                say(f"           Backup: {finding.backup}")
        if "fixable" in left:
            say("To repair, run: turnkeeper doctor --fix")
        elif not left:
            say("All is well.")
    if left:
        sys.exit(FAILED)
