"""The chart: a panel for each figure that a peer has too, with bars from zero to the median."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tools.bench.report import CHARTED, PEERS, Figure, Results, number

# The background is the page's, so these are mid-tones that show on white and on black.
_INK, _OURS, _THEIRS = "#737c87", "#2f81f7", "#8c959f"
_STYLE = {"font.size": 10, "text.color": _INK, "svg.hashsalt": "bench", "svg.fonttype": "none"}
_HEADLINES = (
    *("CPU for a realistic", "Durable turns", "One turn", "Memory", "Start to hello-ok"),
    *("Durable patches", "First history", "A turn after", "Final event"),
)


def draw(results: Results, path: Path) -> None:
    """Draws nothing if no peer ran."""
    shown = [f for start in _HEADLINES for f in results.figures if f.name.startswith(start)]
    if not (shown := [figure for figure in shown if figure.lead()]):
        return
    rows = (len(shown) + 1) // 2
    most_bars = max(len(_targets(figure)) for figure in shown)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        canvas = Canvas(
            figsize=(10, (0.7 + 0.24 * most_bars) * rows),
            layout=ConstrainedLayoutEngine(h_pad=0.12),
        )
        for index, figure in enumerate(shown, 1):
            _panel(canvas.add_subplot(rows, 2, index), figure, results.titles, most_bars)
        canvas.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
    # The text stays text, so it needs a font that every reader has.
    path.write_text(path.read_text().replace("'DejaVu Sans', ", "Helvetica, Arial, "))


def _targets(figure: Figure) -> list[str]:
    return [target for target in (*CHARTED, *PEERS) if target in figure.values]


def _panel(axes: Axes, figure: Figure, titles: dict[str, str], most_bars: int) -> None:
    targets = _targets(figure)
    values = [median(figure.values[target]) for target in targets]
    colours = [_OURS if target in CHARTED else _THEIRS for target in targets]
    below = [median(each) - min(each) for each in map(figure.values.__getitem__, targets)]
    above = [max(each) - median(each) for each in map(figure.values.__getitem__, targets)]
    ranges = {"xerr": [below, above], "error_kw": {"ecolor": _INK, "linewidth": 1, "capsize": 2}}
    bars = axes.barh([titles[target] for target in targets], values, 0.62, color=colours, **ranges)
    unit = figure.unit if figure.more_is_better else f" {figure.unit}"
    axes.bar_label(bars, [number(value) + unit for value in values], padding=4, color=_INK)
    better = "more" if figure.more_is_better else "less"
    axes.set_title(f"{figure.name}\n", loc="left", x=-0.45, size=11, weight="bold", linespacing=0.8)
    axes.text(-0.45, 1.0, f"{better} is better", size=9, style="italic", transform=axes.transAxes)
    widest = max(max(figure.values[target]) for target in targets)
    axes.set(xlim=(0, widest * 1.3), ylim=(most_bars - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0, labelcolor=_INK)
