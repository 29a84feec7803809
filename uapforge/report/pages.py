"""One self-contained HTML page a job, sweep or gate. The dashboard shows the same pages' `main`."""

import base64
import json
import re

import jinja2
from markupsafe import Markup, escape

from uapforge.files import perturbations
from uapforge.pipelines.decision import Decision
from uapforge.pipelines.sweeps import Sweep
from uapforge.report import charts, gates, plots, texts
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
    "with_code": lambda text: Markup(re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))),
    "svg": lambda chart: _data_url("image/svg+xml", plots.svg_of(chart).encode()),
}
_templates.globals["caveat"] = texts.CAVEAT


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _largest_classes(result: Result) -> list[ClassRate]:
    return sorted(result.breakdown.by_class, key=lambda row: (-row.images, row.label))[:20]


def _most_changed_tags(result: Result) -> list[TagRates]:
    rows = result.tagging.by_tag if result.tagging else []
    return sorted(rows, key=lambda row: -max(row.added or 0, row.removed or 0))[:40]


def job_page(outcome: Outcome) -> str:
    result = outcome.result
    axes: tuple[charts.Axis, ...] = ("passes", "seconds") if outcome.curve else ()
    return _templates.get_template("job.html").render(
        result=result,
        finding=texts.finding(result),
        figures=texts.figures(result),
        examples=outcome.evidence.examples,
        delta=_data_url("image/png", perturbations.as_png(outcome.delta, result.patch)),
        charts=[charts.of_curves({"fitting batches": outcome.curve}, axis) for axis in axes],
        classes=_largest_classes(result),
        tags=_most_changed_tags(result),
    )


def hardening_page(result: HardeningResult, curve: list[CurvePoint]) -> str:
    summary = summary_of(result)
    return _templates.get_template("hardening.html").render(
        result=result,
        finding=summary.finding,
        summary=summary,
        chart=charts.of_training(curve),
        classes=[
            (old, new)
            for old in _largest_classes(result.before)
            for new in result.after.breakdown.by_class
            if new.label == old.label
        ],
    )


def sweep_page(sweep: Sweep) -> str:
    return _templates.get_template("sweep.html").render(
        sweep=sweep,
        finding=texts.sweep_finding(sweep),
        targeted=any(cell.targeted_success is not None for cell in sweep.cells),
        images=texts.IMAGES,
        chart=charts.of_sweep(sweep),
        matrix={(c.values["model"], c.values["scored_on"]): c for c in sweep.cells if sweep.request.models},
        request=sweep.request.model_dump(mode="json"),
    )


def gate_page(decision: Decision) -> str:
    said, headers = (
        gates.statement_of(decision),
        {"check_header": gates.CHECK_HEADER, "attack_header": gates.ATTACK_HEADER},
    )
    return _templates.get_template("gate.html").render(decision=decision, said=said, finding=said.finding, **headers)
