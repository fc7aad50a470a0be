"""The figures of a run, and their table."""

from collections.abc import Iterable
from statistics import median

import msgspec

from tools.bench.peers import PEER_LIBRARIES

OPENCLAWS = ("openclaw-7", "openclaw-9")
PEERS = (*PEER_LIBRARIES, *OPENCLAWS)
CHARTED = ("turnkeeper", "turnkeeper-asyncio")
"""The targets of ours that stand beside the peers: the gateway, and the library."""


class Figure(msgspec.Struct):
    name: str
    unit: str
    values: dict[str, list[float]] = {}
    """By target, one for each repeat."""

    @property
    def more_is_better(self) -> bool:
        return self.unit == "/s"

    def lead(self, peers: Iterable[str] = PEERS, target: str = "turnkeeper") -> float | None:
        """How many times better `target` is than the best of `peers`."""
        theirs = [median(self.values[peer]) for peer in peers if peer in self.values]
        if not theirs or target not in self.values:
            return None
        ours = median(self.values[target])
        return ours / max(theirs) if self.more_is_better else min(theirs) / ours


class Results(msgspec.Struct):
    command: str
    machine: str
    titles: dict[str, str]
    """Of each target, with its version."""
    figures: list[Figure] = []
    failures: list[str] = []
    seconds: dict[str, float] = {}
    """What each workload took on each target, over all repeats."""

    def add(self, target: str, name: str, unit: str, value: float) -> None:
        figure = next((each for each in self.figures if each.name == name), None)
        if figure is None:
            self.figures.append(figure := Figure(name, unit))
        figure.values.setdefault(target, []).append(value)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def _cell(values: list[float]) -> str:
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + spread if values else ""


def _lines(rows: list[list[str]], labels: int) -> list[str]:
    """A table whose first `labels` columns are text, and the rest numbers."""
    rule = ["---"] * labels + ["---:"] * (len(rows[0]) - labels)
    return [*(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]]), ""]


def _ratio(lead: float | None) -> str:
    return f"{number(lead)}×" if lead else ""


def _row_for_each_target(results: Results, figures: list[Figure]) -> list[str]:
    rows = [["", *(f"{figure.name}, {figure.unit}" for figure in figures)]]
    for target, title in results.titles.items():
        if any(cells := [_cell(figure.values.get(target, [])) for figure in figures]):
            rows.append([title, *cells])
    for ours in CHARTED:
        if any(cells := [_ratio(figure.lead(PEER_LIBRARIES, ours)) for figure in figures]):
            rows.append([f"{results.titles[ours]} against the best library", *cells])
    return _lines(rows, 1) if figures else []


def _row_for_each_figure(results: Results, figures: list[Figure], *, leads: bool) -> list[str]:
    shown = ("turnkeeper", *OPENCLAWS) if leads else results.titles
    targets = [target for target in shown if any(target in each.values for each in figures)]
    rows = [["Work", "Unit", *map(results.titles.__getitem__, targets)]]
    rows[0] += ["Against OpenClaw"] if leads else []
    for figure in figures:
        cells = [_cell(figure.values.get(target, [])) for target in targets]
        cells += [_ratio(figure.lead(OPENCLAWS))] if leads else []
        rows.append([figure.name, figure.unit, *cells])
    return _lines(rows, 2) if figures else []


def markdown(results: Results) -> str:
    libraries = [each for each in results.figures if each.values.keys() & PEER_LIBRARIES]
    openclaw = [each for each in results.figures if each.lead(OPENCLAWS)]
    rest = [each for each in results.figures if each not in libraries + openclaw]
    lines = [
        f"`{results.command}` on {results.machine}.",
        "",
        "Each figure is the median of the repeats, with their range. A ratio over 1 means that "
        'Turnkeeper is ahead. "Turnkeeper" by itself is the gateway, through its WebSocket.',
        "",
        *_row_for_each_target(results, libraries),
        *_row_for_each_figure(results, openclaw, leads=True),
        *_row_for_each_figure(results, rest, leads=False),
        *(f"- **Failed:** {failure}" for failure in results.failures),
    ]
    return "\n".join(lines).rstrip() + "\n"
