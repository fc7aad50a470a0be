"""The figures of a run, and their table."""

from collections.abc import Iterable
from statistics import median

import msgspec

PEERS = ("openclaw-7", "openclaw-9", "agents-sdk")


class Figure(msgspec.Struct):
    name: str
    unit: str
    values: dict[str, list[float]] = {}
    """By target, one for each repeat."""

    @property
    def more_is_better(self) -> bool:
        return self.unit == "/s"

    def lead(self, peers: Iterable[str] = PEERS) -> float | None:
        """How many times better Turnkeeper's gateway is than the best of `peers`."""
        theirs = [median(self.values[peer]) for peer in peers if peer in self.values]
        if not theirs or "turnkeeper" not in self.values:
            return None
        ours = median(self.values["turnkeeper"])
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


def _table(results: Results, figures: list[Figure], *, leads: bool) -> list[str]:
    targets = [each for each in results.titles if any(each in f.values for f in figures)]
    against = {"Against OpenClaw": PEERS[:2], "Against the best peer": PEERS} if leads else {}
    rows = [["Work", "Unit", *(results.titles[target] for target in targets), *against]]
    rows.append(["---", "---", *["---:"] * (len(targets) + len(against))])
    for figure in figures:
        cells = [_cell(figure.values.get(target, [])) for target in targets]
        ratios = [f"{number(lead)}×" if lead else "" for lead in map(figure.lead, against.values())]
        rows.append([figure.name, figure.unit, *cells, *ratios])
    return [*(f"| {' | '.join(row)} |" for row in rows), ""] if figures else []


def markdown(results: Results) -> str:
    lines = [
        f"`{results.command}` on {results.machine}.",
        "",
        "Each figure is the median of the repeats, with their range. A ratio over 1 means that "
        "Turnkeeper, through its WebSocket, is ahead.",
        "",
        *_table(results, [each for each in results.figures if each.lead()], leads=True),
        *_table(results, [each for each in results.figures if not each.lead()], leads=False),
        *(f"- **Failed:** {failure}" for failure in results.failures),
    ]
    return "\n".join(lines).rstrip() + "\n"
