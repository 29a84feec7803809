"""What each chart shows. `plots` draws it for a report, and the dashboard for the screen."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from uapforge.pipelines.sweeps import SIZE, Sweep, shown_value
from uapforge.schemas.results import CurvePoint, Record

Axis = Literal["passes", "seconds"]
IN_TRAINING = "answers unlike the original's"
_PASSES = "forward and gradient images"
_MOST_POINTS, _MOST_CELLS, _COLOURS = 400, 20, 10


class Line(Record):
    label: str
    points: list[tuple[float, float]]
    colour: int = 0
    """A place in the palette."""
    dashed: bool = False


class Chart(Record):
    """Rates against anything."""

    x_label: str
    y_label: str
    lines: list[Line]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Counted from the last, which always stays."""
    return [(round(x, 2), round(y, 4)) for x, y in points[:: -1 - len(points) // _MOST_POINTS][::-1]]


def of_curves(named: Mapping[str, Sequence[CurvePoint]], against: Axis) -> Chart:
    lines = []
    for colour, (name, curve) in enumerate(named.items()):
        xs = [point.seconds if against == "seconds" else point.passes for point in curve]
        # A point rests on as few as eight images, so each is averaged with the four before it.
        rates = (
            statistics.fmean(p.fooling_rate for p in curve[max(0, end - 4) : end + 1]) for end in range(len(curve))
        )
        lines.append(Line(label=name, points=_thinned(list(zip(xs, rates, strict=True))), colour=colour))
        measured = [(x, p.validation_rate) for x, p in zip(xs, curve, strict=True) if p.validation_rate is not None]
        if measured:
            lines.append(Line(label=f"{name} (validation)", points=_thinned(measured), colour=colour, dashed=True))
    return Chart(
        x_label="seconds" if against == "seconds" else _PASSES, y_label="fooled in fitting batches", lines=lines
    )


def of_training(curve: Sequence[CurvePoint]) -> Chart:
    line = Line(label="training", points=_thinned([(point.gradient_images, point.fooling_rate) for point in curve]))
    return Chart(x_label="gradient images", y_label=IN_TRAINING, lines=[line])


def of_sweep(sweep: Sweep) -> Chart | None:
    if sweep.request.form != "robustness":
        cells = enumerate(cell for cell in sweep.cells[:_MOST_CELLS] if cell.curve)
        lines = [Line(label=cell.label, points=cell.curve, colour=n, dashed=n >= _COLOURS) for n, cell in cells]
        return Chart(x_label=_PASSES, y_label="validation fooling rate", lines=lines) if lines else None
    if (path := sweep.request.bound) == SIZE:
        shares = all(cell.values[SIZE] < 1 for cell in sweep.cells)
        unit, axis = (100, "the patch, in % of the area") if shares else (1, "the patch's side in pixels")
    else:
        unit, axis = (1, "ξ") if sweep.request.spec.get("norm") == "l2" else (255, "ξ × 255")
    points = sorted((cell.values[path] * unit, cell.attacked_rate or 0) for cell in sweep.cells if cell.rates)
    rate = "sent to the target" if any(cell.targeted_success is not None for cell in sweep.cells) else "fooling rate"
    return Chart(x_label=axis, y_label=rate, lines=[Line(label="mean", points=points)])


def _by_path(spec: Mapping[str, Any]) -> dict[str, str]:
    """Each value as a person would write it."""
    flat: dict[str, Any] = {}
    for field, value in spec.items():
        inner = value if isinstance(value, dict) else {"": value}
        flat |= {f"{field}.{key}".removesuffix(".").removesuffix(".type"): each for key, each in inner.items()}
    return {path: shown_value(path, value, spec["norm"]) for path, value in flat.items() if value not in (None, [])}


def labels_of(specs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """For each job's id, the fields in which it differs from the others. Its id is added where that is not enough."""
    values = {job: _by_path(spec) for job, spec in specs.items()}
    paths = dict.fromkeys(path for each in values.values() for path in each if path not in ("priority", "reuse"))
    differing = [path for path in paths if len({each.get(path) for each in values.values()}) > 1]
    labels = {
        job: ", ".join(f"{p}={each[p]}" if p in each else f"no {p}" for p in differing) for job, each in values.items()
    }
    repeated = [*labels.values()].count
    return {
        job: label if label and repeated(label) == 1 else f"{label} job {job[:8]}".strip()
        for job, label in labels.items()
    }
