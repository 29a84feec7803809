"""A chart as SVG, for pages that run no script. Its colours read on light and dark pages."""

import io
import textwrap
import threading
from typing import Any

from uapforge.report.charts import Chart

_INK = "#7b8494"
_COLOURS = (
    "#2f7de1",
    "#e8710a",
    "#1ea672",
    "#d6336c",
    "#9467e0",
    "#b8960c",
    "#17a2b8",
    "#a1745c",
    "#8c9a1d",
    "#888",
)
_one_at_a_time = threading.Lock()  # matplotlib's font cache and settings are global


def svg_of(chart: Chart) -> str:
    # Here, as its import would add half a second to the start of the API.
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    ink = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK)
    style: Any = ink | {"svg.hashsalt": "uapforge", "text.parse_math": False, "font.size": 10}
    labels = [textwrap.fill(f" {line.label}", 70) for line in chart.lines]
    legend_rows = sum(1 + label.count("\n") for label in labels) * (len(labels) > 1)
    with _one_at_a_time, matplotlib.rc_context(style):
        figure = Figure((5.6, 3.2 + 0.18 * legend_rows), layout="constrained")
        axes = figure.subplots()
        for line, label in zip(chart.lines, labels, strict=True):
            xs, ys = [x for x, _ in line.points], [y for _, y in line.points]
            colour, marker = _COLOURS[line.colour % len(_COLOURS)], "o" if len(xs) <= 12 else None
            axes.plot(xs, ys, "--" if line.dashed else "-", label=label, color=colour, marker=marker, markersize=4)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label, ylim=(0, 1.02))
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color=_INK, alpha=0.2)
        if legend_rows:
            figure.legend(frameon=False, loc="outside lower left", fontsize=9)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return svg.getvalue()
