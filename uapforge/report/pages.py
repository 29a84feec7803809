"""One self-contained HTML page a job or sweep. The dashboard shows the same pages' `main`."""

import base64
import json

import jinja2

from uapforge.files import perturbations
from uapforge.pipelines.sweeps import Sweep
from uapforge.report import plots, texts
from uapforge.report.summaries import summary_of
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import ClassRate, CurvePoint, Outcome, Result

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("uapforge.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_templates.filters |= {
    "percent": texts.percent,
    "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
}
_templates.globals["caveat"] = texts.CAVEAT


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _svg(chart: str) -> str:
    return _data_url("image/svg+xml", chart.encode())


def _largest_classes(result: Result) -> list[ClassRate]:
    return sorted(result.breakdown.by_class, key=lambda row: (-row.images, row.label))[:20]


def job_page(outcome: Outcome) -> str:
    result = outcome.result
    axes: tuple[plots.Axis, ...] = ("passes", "seconds") if outcome.curve else ()
    return _templates.get_template("job.html").render(
        result=result,
        finding=texts.finding(result),
        figures=texts.figures(result),
        examples=outcome.evidence.examples,
        delta=_data_url("image/png", perturbations.encode(outcome.delta, "png")),
        charts={axis: _svg(plots.curves({"fitting batches": outcome.curve}, axis)) for axis in axes},
        classes=_largest_classes(result),
    )


def hardening_page(result: HardeningResult, curve: list[CurvePoint]) -> str:
    summary, points = summary_of(result), [(point.gradient_images, point.fooling_rate) for point in curve]
    return _templates.get_template("hardening.html").render(
        result=result,
        finding=summary.finding,
        summary=summary,
        chart=_svg(plots.chart({"training": points}, "gradient images", "answers unlike the original's")),
        classes=[
            (old, new)
            for old in _largest_classes(result.before)
            for new in result.after.breakdown.by_class
            if new.label == old.label
        ],
    )


def sweep_page(sweep: Sweep) -> str:
    chart, targeted = None, any(cell.targeted_success is not None for cell in sweep.cells)
    if sweep.request.form == "robustness":
        levels = sweep.request.spec.get("norm") != "l2"
        points = [(c.values["xi"] * (255 if levels else 1), c.attacked_rate or 0) for c in sweep.cells if c.rates]
        rate = "sent to the target" if targeted else "fooling rate"
        chart = plots.chart({"mean": points}, "ξ × 255" if levels else "ξ", rate, marker="o")
    elif lines := {cell.label: cell.curve for cell in sweep.cells[:30] if cell.curve}:
        chart = plots.chart(lines, plots.PASSES, "validation fooling rate", marker=".")
    return _templates.get_template("sweep.html").render(
        sweep=sweep,
        finding=texts.sweep_finding(sweep),
        targeted=targeted,
        images=texts.IMAGES,
        chart=chart and _svg(chart),
        matrix={(c.values["model"], c.values["scored_on"]): c for c in sweep.cells if sweep.request.models},
        request=sweep.request.model_dump(mode="json"),
    )
