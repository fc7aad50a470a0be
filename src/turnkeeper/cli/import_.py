"""`turnkeeper import`"""

import sys
import time
from functools import partial

import click
import msgspec
import trio

from turnkeeper.admin.openclaw.importer import import_state
from turnkeeper.admin.openclaw.report import Imported, Progress
from turnkeeper.cli.exits import FAILED
from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.terminal import one_line, print_json, remark, say

_QUIET_BELOW = 1000
"""Fewer sessions or files than this are copied too soon to need a count."""
_SECONDS_BETWEEN_COUNTS = 1


@click.command("import")
@click.argument("source", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@state_dir_option
@json_option
def command(source: str, state_dir: str | None, as_json: bool) -> None:
    """Copy the sessions, config, API keys and jobs of the OpenClaw state directory DIR.

    OpenClaw may keep running. Nothing in DIR changes but SQLite's -shm files, and nothing here is
    overwritten. The exit code is 1 if a conversation could not be brought.
    """
    done = trio.run(partial(import_state, source, state_dir, on_progress=_Counter().show))
    if as_json:
        print_json(msgspec.to_builtins(done))
    else:
        _describe(done)
    if done.lost:
        sys.exit(FAILED)


class _Counter:
    """Shows progress on standard error, about once a second."""

    def __init__(self) -> None:
        self._shown = time.monotonic()

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        is_last = progress.done == progress.total >= _QUIET_BELOW
        if is_last or now - self._shown >= _SECONDS_BETWEEN_COUNTS:
            self._shown = now
            remark(f"{progress.done:,} of {progress.total:,} {progress.what}")


def _describe(done: Imported) -> None:
    say(
        f"Copied {done.sessions} session(s), {done.files} file(s) and {done.cron_jobs} cron "
        f"job(s) into {done.state_dir}."
    )
    if done.already_here:
        say(f"{done.already_here} session(s) were here already, and stay as they are.")
    sections = {
        "Will not run here": [
            f"{kind}: {', '.join(its)}" for kind, its in done.not_running.items()
        ],
        "Good to know": done.notes,
        "To do": done.problems,
        "Conversations that could NOT be copied": done.lost,
    }
    for title, lines in sections.items():
        if lines:
            say(f"\n{title}:")
        for line in lines:
            say(f"  {one_line(line)}")
