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
@state_dir_option
@json_option
def command(fix: bool, state_dir: str | None, as_json: bool) -> None:
    """Check a state directory, and repair it. Exits with 1 while something is wrong.

    Before you go back to OpenClaw, stop Turnkeeper and run this with --fix.
    """
    findings = trio.run(partial(examine, state_dir, fix=fix))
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
