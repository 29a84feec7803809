"""What a job leaves: δ, the curve, the evidence and the report."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import TypeAdapter

from uapforge.api import rendering
from uapforge.api.context import DOWNLOADS, JobId, Reader, Service
from uapforge.api.problems import problems
from uapforge.db import artifacts, jobs
from uapforge.errors import ConflictError
from uapforge.files import origins, perturbations
from uapforge.report import charts
from uapforge.schemas.fields import Text
from uapforge.schemas.patch import Patch
from uapforge.schemas.results import CurvePoint, Evidence, Origin, curve_csv

router = APIRouter(prefix="/v1", tags=["results"], responses=problems(404))
_MEDIA = {
    "npy": "application/octet-stream",
    "safetensors": "application/octet-stream",
    "png": "image/png",
    "json": "application/json",
    "csv": "text/csv",
    "svg": "image/svg+xml",
    "html": "text/html",
    "md": "text/markdown",
    "junit": "application/xml",
}


def sends(*formats: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {_MEDIA[name]: {} for name in formats}}}


def file_response(content: str | bytes, format: str) -> Response:
    return Response(content, media_type=_MEDIA[format])


@router.get(
    "/jobs/{job_id}/perturbation",
    response_class=Response,
    responses=sends("npy", "png") | problems(409),
    dependencies=DOWNLOADS,
)
def download_perturbation(
    job_id: JobId, service: Service, caller: Reader, format: perturbations.Format = "npy", partial: bool = False
) -> Response:
    """δ as float32 C×H×W on the [0, 1] scale, added before normalisation; `png` stretches it for viewing.

    A patch is its own pixels, C×size×size in [0, 1], and its `png` is exact.

    `safetensors` holds δ's origin too, which an .npy has no room for.

    A job that has not ended gives its δ so far only with `partial`, so that no pipeline takes it for the last.
    """
    with service.database.reading() as connection:
        row = jobs.row_of(connection, caller.project, job_id)
        if row.finished_at is None and not partial:
            raise ConflictError(f"job {job_id} is {row.status}; wait for it, or ask with partial=true")
        origin = None if format == "npy" else artifacts.origin(connection, job_id)
        delta = jobs.delta(connection, caller.project, job_id)
    if format == "png":
        given = Patch(**row.spec["patch"]) if row.spec.get("patch") else None
        patch = (origin and origin.patch) or given
        content = origins.patch_png(delta, patch, origin) if patch else perturbations.as_png(delta, None)
    else:
        content = perturbations.encode(delta) if format == "npy" else origins.as_safetensors(delta, origin)
    response = file_response(content, format)
    response.headers["Content-Disposition"] = f'attachment; filename="{job_id[:8]}-perturbation.{format}"'
    return response


@router.get("/jobs/{job_id}/origin", responses=problems(409), dependencies=DOWNLOADS)
def download_origin(job_id: JobId, service: Service, caller: Reader) -> Origin:
    """Where the job's δ came from. Saved as `origin.json` beside δ's .npy, it is read with it."""
    with service.database.reading() as connection:
        origin, delta = artifacts.origin(connection, job_id), jobs.delta(connection, caller.project, job_id)
    if not origin:
        raise ConflictError(f"job {job_id} scored a δ of unknown origin")
    return origins.bound_to(origin, delta)


@router.get("/jobs/{job_id}/curve", response_model=list[CurvePoint], responses=sends("csv"), dependencies=DOWNLOADS)
def download_curve(
    job_id: JobId, service: Service, caller: Reader, format: Literal["json", "csv"] = "json"
) -> Response:
    """Loss and fooling rate against steps, passes and seconds, as far as the job has come."""
    with service.database.reading() as connection:
        jobs.row_of(connection, caller.project, job_id)
        curve = jobs.curve(connection, job_id)
    return file_response(
        curve_csv(curve) if format == "csv" else TypeAdapter(list[CurvePoint]).dump_json(curve), format
    )


@router.get("/curves", response_class=Response, responses=sends("svg", "json"))
async def plot_curves(
    job: Annotated[list[Text], Query(min_length=1, max_length=10)],
    service: Service,
    caller: Reader,
    against: charts.Axis = "passes",
    format: Literal["svg", "json"] = "svg",
) -> Response:
    """Several jobs' curves laid over each other, each labelled by what sets its job apart."""
    return file_response(await service.render(rendering.curves, caller.project, job, against, format), format)


@router.get("/jobs/{job_id}/evidence", response_model=Evidence, responses=problems(409), dependencies=DOWNLOADS)
def download_evidence(job_id: JobId, service: Service, caller: Reader) -> Response:
    """What happened to each scored image, for paired tests, and a few before/after pictures."""
    with service.database.reading() as connection:
        return file_response(jobs.artifact(connection, caller.project, job_id, "evidence"), "json")


@router.get("/jobs/{job_id}/report", response_class=Response, responses=sends("html", "md", "junit") | problems(409))
async def download_report(
    job_id: JobId, service: Service, caller: Reader, format: Literal["html", "md", "junit"] = "html"
) -> Response:
    """One self-contained page, or a summary for a pull request or a CI system. `junit` also reports a failed job."""
    return file_response(await service.render(rendering.job_report, caller.project, job_id, format), format)
