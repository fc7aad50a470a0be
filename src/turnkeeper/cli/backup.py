"""`turnkeeper backup`."""

from functools import partial
from pathlib import Path

import click
import msgspec

from turnkeeper.admin.backup.archive import back_up
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.progress import progress_bars
from turnkeeper.cli.settings import load_settings
from turnkeeper.cli.tables import counted
from turnkeeper.cli.terminal import one_line, print_json, remark, say

_NAMES_SHOWN = 10


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@state_dir_option
@json_option
def command(file: Path, state_dir: str | None, as_json: bool) -> None:
    """Write the state directory to FILE, a ZIP archive. The gateway may keep running.

    It has every message that was acknowledged before it began. It holds your secrets too.
    """
    config = load_settings(state_dir)
    with progress_bars() as show:
        backup = back_up(config, file, partial(show, "Backing up"))
    if as_json:
        print_json(msgspec.to_builtins(backup))
        return
    what = f"{counted(backup.sessions, 'session')} in {counted(backup.files, 'file')}"
    say(f"Backed up {what} to {one_line(str(file))}.")
    if names := backup.left_out:
        count = counted(len(names), "path")
        remark(f"Left out {count}, as links, special files or outside the state directory:")
        for name in names[:_NAMES_SHOWN]:
            remark(f"  {one_line(name)}")
