"""Charts and reports, from the database to their text, in processes of their own: they would hold the API's GIL."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection

from uapforge.db import jobs, sweeps
from uapforge.db.database import Database
from uapforge.errors import ConflictError
from uapforge.report import pages, plots, summaries
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import Evidence, Outcome
from uapforge.settings import Settings


@functools.cache
def _database(home: Path, url: str | None) -> Database:
    return Database(Settings(home=home, database_url=url))


def run(home: Path, url: str | None, render: Callable[..., str], *arguments: Any) -> str:
    with _database(home, url).reading() as connection:
        return render(connection, *arguments)


def curves(connection: Connection, project: str, job_ids: list[str], against: plots.Axis) -> str:
    specs = {job_id: jobs.row_of(connection, project, job_id).spec for job_id in job_ids}
    named = {
        f"{each[:8]} {s['model']}, {s['prior']['type']}": jobs.curve(connection, each) for each, s in specs.items()
    }
    return plots.curves(named, against)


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
