"""Charts as SVG, for reports and the dashboard alike. Their colours read on light and dark pages."""

import io
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from uapforge.schemas.results import CurvePoint

Axis = Literal["passes", "seconds"]
Line = Sequence[tuple[float, float]]
PASSES = "forward and gradient images"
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


def chart(lines: Mapping[str, Line], x_label: str, y_label: str, marker: str | None = None) -> str:
    """Rates against anything."""
    # Here, as its import would add half a second to the start of the API.
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    ink = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK)
    style: Any = ink | {"svg.hashsalt": "uapforge", "text.parse_math": False, "font.size": 10}
    with _one_at_a_time, matplotlib.rc_context(style):
        figure = Figure((5.6, 3.2 + 0.18 * len(lines) * (len(lines) > 1)), layout="constrained")
        axes = figure.subplots()
        for number, (label, points) in enumerate(lines.items()):
            dashes = ("-", "--", ":")[number // len(_COLOURS) % 3]
            xs, ys = [x for x, _ in points], [y for _, y in points]
            axes.plot(xs, ys, dashes, label=f" {label[:70]}", color=_COLOURS[number % len(_COLOURS)], marker=marker)
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, 1.02))
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color=_INK, alpha=0.2)
        if len(lines) > 1:
            figure.legend(frameon=False, loc="outside lower left", fontsize=9)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def curves(named: Mapping[str, Sequence[CurvePoint]], against: Axis) -> str:
    lines: dict[str, Line] = {}
    for name, curve in named.items():
        xs = [point.seconds if against == "seconds" else point.passes for point in curve]
        # A point rests on as few as eight images, so each is averaged with the four before it.
        windows = (curve[max(0, end - 4) : end + 1] for end in range(len(curve)))
        lines[name] = list(zip(xs, (sum(p.fooling_rate for p in w) / len(w) for w in windows), strict=True))
        if validated := [
            (x, p.validation_rate) for x, p in zip(xs, curve, strict=True) if p.validation_rate is not None
        ]:
            lines[f"{name} (validation split)"] = validated
    return chart(lines, "seconds" if against == "seconds" else PASSES, "fooled in fitting batches")
