"""Charts and reports, from the database to their text, in processes of their own: they would hold the API's GIL."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection

from uapforge.db import gates, ids, jobs, sweeps
from uapforge.db.database import database_at
from uapforge.errors import ConflictError
from uapforge.report import charts, pages, plots, summaries, texts
from uapforge.report.gates import markdown
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import Evidence, Outcome


def call(function: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(function)(*arguments)


def run(home: Path, url: str | None, render: Callable[..., str], *arguments: Any) -> str:
    with database_at(home, url).reading() as connection:
        return render(connection, *arguments)


def curves(connection: Connection, project: str, given: list[str], against: charts.Axis, format: str) -> str:
    job_ids = dict.fromkeys(ids.in_full(connection, project, "job", each) for each in given)
    specs = {each: jobs.row_of(connection, project, each).spec for each in job_ids}
    named = {label: jobs.curve(connection, each) for each, label in charts.labels_of(specs).items()}
    chart = charts.of_curves(named, against)
    if all(spec.get("harden") for spec in specs.values()):
        chart = chart.model_copy(update={"y_label": charts.IN_TRAINING})
    return plots.svg_of(chart) if format == "svg" else chart.model_dump_json()


def gate_report(connection: Connection, project: str, gate_id: str, format: Literal["html", "md", "junit"]) -> str:
    decision = gates.decision(connection, project, gate_id)
    if format == "junit":
        return texts.junit(decision.model, decision.checks)
    return pages.gate_page(decision) if format == "html" else markdown(decision)


def job_report(connection: Connection, project: str, job_id: str, format: Literal["html", "md", "junit"]) -> str:
    job = jobs.get(connection, project, job_id)
    if format == "junit" and job.ended:
        return summaries.job_junit(job)
    if not job.result:
        raise ConflictError(f"job {job_id} has no report: its status is {job.status}")
    if format == "md":
        return summaries.job_markdown(job.result)
    curve = jobs.curve(connection, job_id)
    if isinstance(job.result, HardeningResult):
        return pages.hardening_page(job.result, curve)
    evidence = Evidence.model_validate_json(jobs.artifact(connection, project, job_id, "evidence"))
    return pages.job_page(Outcome(jobs.delta(connection, project, job_id), job.result, curve, evidence))


def sweep_report(connection: Connection, project: str, sweep_id: str) -> str:
    return pages.sweep_page(sweeps.get(connection, project, sweep_id))
