"""Results as tables, and the short forms of times and sizes that go in them."""

import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import click

from turnkeeper.cli.terminal import one_line, say

_GAP = "  "
_LEAST_LAST_COLUMN = 20
_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """One line a row. Only the last column is ever cut, and only to fit a terminal."""
    from rich.cells import cell_len, set_cell_size

    lines = [list(headings), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    used = sum(widths[:-1]) + len(_GAP) * len(widths[:-1])
    room = max(shutil.get_terminal_size().columns - used, _LEAST_LAST_COLUMN)
    cuts = sys.stdout.isatty()

    def laid_out(cells: list[str]) -> str:
        *others, last = cells
        if cuts and cell_len(last) > room:
            last = f"{set_cell_size(last, room - 1)}…"
        return _GAP.join([*map(set_cell_size, others, widths), last]).rstrip()

    click.secho(laid_out(lines[0]), bold=True)
    say("\n".join(map(laid_out, lines[1:])))


def print_facts(facts: Mapping[str, object]) -> None:
    """Those that are `None` are left out."""
    width = max(map(len, facts))
    for name, value in facts.items():
        if value is not None:
            click.echo(click.style(name.ljust(width), bold=True) + _GAP + _cell(value))


def span(ms: float) -> str:
    """In its largest unit, as in `3h`."""
    unit, size = next((each for each in _UNITS if ms >= each[1]), _UNITS[-1])
    return f"{ms // size:.0f}{unit}"


def duration(ms: int) -> str:
    """Exactly, as in `1h30m`."""
    terms = []
    for unit, size in (*_UNITS, ("ms", 1)):
        count, ms = divmod(ms, size)
        terms.append(f"{count}{unit}" if count else "")
    return "".join(terms)


def relative(at_ms: float | None, now_ms: float) -> str | None:
    if not at_ms:
        return None
    return f"in {span(at_ms - now_ms)}" if at_ms > now_ms else f"{span(now_ms - at_ms)} ago"


def moment(at_ms: float | None) -> str | None:
    """In the host's time zone."""
    try:
        return f"{datetime.fromtimestamp(at_ms / 1000):%Y-%m-%d %H:%M:%S}" if at_ms else None
    except (ValueError, OverflowError, OSError):
        return str(at_ms)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cell(value: object) -> str:
    return "-" if value is None else one_line(str(value))
