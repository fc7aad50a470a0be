"""`turnkeeper logs`."""

import json
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

import click

from turnkeeper.cli.options import json_option, state_dir_option
from turnkeeper.cli.terminal import one_line, plain, print_json, remark, say
from turnkeeper.config.load import resolve_state_dir
from turnkeeper.config.schema import Config
from turnkeeper.errors import StorageError
from turnkeeper.protocol.discovery import log_path

_COLOURS = {"warning": "yellow", "error": "red", "critical": "red"}


@click.command("logs")
@click.option("-f", "--follow", is_flag=True, help="Go on printing lines as they come.")
@click.option("--limit", type=click.IntRange(0), default=200, help="Last lines. Default: 200.")
@click.option("--max-bytes", type=click.IntRange(1), default=250_000, help="How far back to read.")
@click.option(
    "--interval",
    metavar="MS",
    type=click.IntRange(1, 2**31),
    default=250,
    help="How often --follow looks.",
)
@click.option("--utc/--local-time", help="The zone of the times. Default: local.")
@click.option("--plain", "--no-color", "colourless", is_flag=True, help="No colours.")
@json_option
@state_dir_option
def command(
    follow: bool,
    limit: int,
    max_bytes: int,
    interval: int,
    utc: bool,
    colourless: bool,
    as_json: bool,
    state_dir: str | None,
) -> None:
    """Print the gateway's log. It need not be running."""
    # A broken config is a reason to read the log, so none is loaded.
    path = log_path(Config(resolve_state_dir(state_dir, os.environ), Path(), {}))
    if not path.exists():
        remark(f"No gateway has written to {path} yet.")
    for line in read_lines(path, limit, max_bytes, interval / 1000 if follow else None):
        record = _record(line.decode(errors="replace"))
        if as_json:
            print_json(record, indent=None)
        elif record["type"] == "raw":
            say(record["raw"])
        else:
            _print(record, utc, colourless)


def read_lines(
    path: Path, limit: int, max_bytes: int, pause_seconds: float | None
) -> Iterator[bytes]:
    """The last whole lines; then, given a pause, all later ones, across rotations."""
    is_first = True
    while True:
        try:
            with path.open("rb") as file:
                if is_first:
                    yield from _last_lines(file, limit, max_bytes)
                if pause_seconds is None:
                    return
                yield from _later_lines(file, path, pause_seconds)
        except FileNotFoundError:
            if pause_seconds is None:
                return
            time.sleep(pause_seconds)
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
        is_first = False


def _last_lines(file: BinaryIO, limit: int, max_bytes: int) -> list[bytes]:
    start = file.seek(max(file.seek(0, os.SEEK_END) - max_bytes - 1, 0))
    lines = _whole_lines(file)[bool(start) :]
    return lines[max(len(lines) - limit, 0) :]


def _later_lines(file: BinaryIO, path: Path, pause_seconds: float) -> Iterator[bytes]:
    """Until the file is rotated or emptied. Lines written just before then are still read."""
    while True:
        try:
            now = path.stat()
            gone = not os.path.samestat(now, os.fstat(file.fileno())) or now.st_size < file.tell()
        except FileNotFoundError:
            gone = True
        yield from _whole_lines(file)
        if gone:
            return
        time.sleep(pause_seconds)


def _whole_lines(file: BinaryIO) -> list[bytes]:
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return lines


def _record(line: str) -> dict[str, Any]:
    """In the shape of OpenClaw's `logs --json`."""
    try:
        fields = dict(json.loads(line))
        datetime.fromisoformat(fields["timestamp"])
        names = {"timestamp": "time", "logger": "subsystem", "event": "message"}
        return {"type": "log", **{names.get(name, name): fields[name] for name in fields}}
    except (ValueError, TypeError, KeyError):
        return {"type": "raw", "raw": line}


def _print(record: dict[str, Any], utc: bool, colourless: bool) -> None:
    when = datetime.fromisoformat(record.pop("time")).astimezone(UTC if utc else None)
    level, message = one_line(str(record.pop("level", ""))), str(record.pop("message", ""))
    more = [f"{name}={record[name]}" for name in record if name not in ("type", "subsystem")]
    # Later lines are indented, so that no text can pose as another record.
    text = plain(" ".join([message, *more])).replace("\n", "\n    ")
    label = click.style(level.ljust(7), fg=_COLOURS.get(level))
    click.echo(f"{when:%Y-%m-%d %H:%M:%S} {label} {text}", color=False if colourless else None)
