"""The chart: a panel for each figure that a peer has too, with bars from zero."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tools.bench.report import PEERS, Figure, Results, number

# The background is the page's, so these are mid-tones that show on white and on black.
_INK, _OURS, _THEIRS = "#737c87", "#2f81f7", "#8c959f"
_STYLE = {"font.size": 10, "text.color": _INK, "svg.hashsalt": "bench", "svg.fonttype": "none"}
_HEADLINES = (
    *("Durable turns", "One turn, ", "Durable patches", "A patch", "First history"),
    *("A turn after", "Start to hello-ok", "Memory", "Final event"),
)


def draw(results: Results, path: Path) -> None:
    """Draws nothing if no peer ran."""
    shown = [f for start in _HEADLINES for f in results.figures if f.name.startswith(start)]
    if not (shown := [figure for figure in shown if figure.lead()]):
        return
    rows = (len(shown) + 1) // 2
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        canvas = Canvas(figsize=(10, 1.6 * rows), layout=ConstrainedLayoutEngine(h_pad=0.12))
        for index, figure in enumerate(shown, 1):
            _panel(canvas.add_subplot(rows, 2, index), figure, results.titles)
        canvas.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
    # The text stays text, so it needs a font that every reader has.
    path.write_text(path.read_text().replace("'DejaVu Sans', ", "Helvetica, Arial, "))


def _panel(axes: Axes, figure: Figure, titles: dict[str, str]) -> None:
    targets = [target for target in ("turnkeeper", *PEERS) if target in figure.values]
    values = [median(figure.values[target]) for target in targets]
    colours = [_OURS, *[_THEIRS] * (len(targets) - 1)]
    bars = axes.barh([titles[target] for target in targets], values, 0.62, color=colours)
    unit = figure.unit if figure.more_is_better else f" {figure.unit}"
    axes.bar_label(bars, [number(value) + unit for value in values], padding=4, color=_INK)
    better = "more" if figure.more_is_better else "less"
    axes.set_title(f"{figure.name}\n", loc="left", x=-0.45, size=11, weight="bold", linespacing=0.8)
    axes.text(-0.45, 1.03, f"{better} is better", size=9, style="italic", transform=axes.transAxes)
    axes.set(xlim=(0, max(values) * 1.3), ylim=(3.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0, labelcolor=_INK)
