"""One self-contained HTML page a job or sweep. The dashboard shows the same pages' `main`."""

import base64
import json

import jinja2

from uapforge.files import perturbations
from uapforge.pipelines.sweeps import SIZE, Sweep
from uapforge.report import plots, texts
from uapforge.report.summaries import summary_of
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import ClassRate, CurvePoint, Outcome, Result, TagRates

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


def _most_changed_tags(result: Result) -> list[TagRates]:
    rows = result.tagging.by_tag if result.tagging else []
    return sorted(rows, key=lambda row: -max(row.added or 0, row.removed or 0))[:40]


def job_page(outcome: Outcome) -> str:
    result = outcome.result
    axes: tuple[plots.Axis, ...] = ("passes", "seconds") if outcome.curve else ()
    return _templates.get_template("job.html").render(
        result=result,
        finding=texts.finding(result),
        figures=texts.figures(result),
        examples=outcome.evidence.examples,
        delta=_data_url("image/png", perturbations.as_png(outcome.delta, result.patch)),
        charts={axis: _svg(plots.curves({"fitting batches": outcome.curve}, axis)) for axis in axes},
        classes=_largest_classes(result),
        tags=_most_changed_tags(result),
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
        if (path := sweep.request.bound) == SIZE:
            shares = all(cell.values[SIZE] < 1 for cell in sweep.cells)
            unit, axis = (100, "the patch, in % of the area") if shares else (1, "the patch's side in pixels")
        else:
            unit, axis = (1, "ξ") if sweep.request.spec.get("norm") == "l2" else (255, "ξ × 255")
        points = sorted((cell.values[path] * unit, cell.attacked_rate or 0) for cell in sweep.cells if cell.rates)
        chart = plots.chart({"mean": points}, axis, "sent to the target" if targeted else "fooling rate", marker="o")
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
