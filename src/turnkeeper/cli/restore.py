"""`turnkeeper restore`."""

import os
import shlex
from functools import partial
from pathlib import Path

import click
import msgspec

from turnkeeper.admin.backup.archive import restore
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.progress import progress_bars
from turnkeeper.cli.tables import counted, moment
from turnkeeper.cli.terminal import one_line, print_json, say
from turnkeeper.config.load import resolve_state_dir


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@state_dir_option
@json_option
def command(file: Path, state_dir: str | None, as_json: bool) -> None:
    """Unpack the back-up FILE into a state directory that is new or empty.

    A gateway that starts there resumes the runs that were unfinished, as after a crash.
    """
    folder = resolve_state_dir(state_dir, os.environ)
    with progress_bars() as show:
        backup = restore(file, folder, partial(show, "Restoring"))
    if as_json:
        print_json(msgspec.to_builtins(backup))
        return
    say(f"Restored {counted(backup.sessions, 'session')}, as of {moment(backup.taken_at)}.")
    say(f"To use them: turnkeeper gateway --state-dir {one_line(shlex.quote(str(folder)))}")
