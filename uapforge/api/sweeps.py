"""Sweeps: many jobs from one request."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Response

from uapforge.api import rendering
from uapforge.api.context import DOWNLOADS, WRITES, Admin, IdempotencyKey, Reader, Service, Submitter, SweepId
from uapforge.api.downloads import file_response, sends
from uapforge.api.problems import problems
from uapforge.db import submissions, sweeps
from uapforge.pipelines.sweeps import Sweep, SweepSpec
from uapforge.schemas.bodies import Page

router = APIRouter(prefix="/v1/sweeps", tags=["sweeps"])
_BASE = {"model": "timm/resnet18.tv_in1k", "dataset": "photos"}
_EXAMPLES = {
    "Priors at one budget": {"spec": _BASE, "grid": {"prior": ["uniform", "entropy", "history"]}},
    "Robustness over ξ": {"spec": _BASE, "form": "robustness"},
    "Transfer matrix": {
        "spec": {"dataset": "photos"},
        "form": "transfer",
        "models": ["current", "candidate"],
    },
}


@router.post("", status_code=202, responses=problems(403, 409, 429), dependencies=WRITES)
def submit_sweep(
    sweep: Annotated[SweepSpec, Body(openapi_examples={name: {"value": value} for name, value in _EXAMPLES.items()})],
    service: Service,
    caller: Submitter,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Sweep:
    """Queue all of its jobs, or none. Single jobs of the same priority go before them."""
    with service.database.writing() as connection:
        sweep_id = submissions.submit_sweep(connection, service.settings, caller.project, sweep, idempotency_key)
        submitted = sweeps.get(connection, caller.project, sweep_id)
    service.reconciler.waking.nudge()
    response.headers["Location"] = f"/v1/sweeps/{sweep_id}"
    return submitted


@router.get("", dependencies=DOWNLOADS)
def list_sweeps(
    service: Service,
    caller: Reader,
    cursor: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[Sweep]:
    """Newest first, without their curves."""
    with service.database.reading() as connection:
        found = sweeps.newest(connection, caller.project, cursor, limit + 1)
    return Page[Sweep](items=found[:limit], next=str(cursor + limit) if len(found) > limit else None)


@router.get("/{sweep_id}", responses=problems(404), dependencies=DOWNLOADS)
def show_sweep(sweep_id: SweepId, service: Service, caller: Reader) -> Sweep:
    """Mean and spread of each cell, from the jobs that have succeeded so far."""
    with service.database.reading() as connection:
        return sweeps.get(connection, caller.project, sweep_id)


@router.get("/{sweep_id}/report", response_class=Response, responses=sends("html") | problems(404))
async def download_sweep_report(sweep_id: SweepId, service: Service, caller: Reader) -> Response:
    """One self-contained page."""
    return file_response(await service.render(rendering.sweep_report, caller.project, sweep_id), "html")


@router.post("/{sweep_id}/cancel", responses=problems(403, 404), dependencies=WRITES)
def cancel_sweep(sweep_id: SweepId, service: Service, caller: Submitter) -> Sweep:
    """Cancel its unfinished jobs."""
    with service.database.writing() as connection:
        sweeps.cancel(connection, caller.project, sweep_id)
        return sweeps.get(connection, caller.project, sweep_id)


@router.delete("/{sweep_id}", status_code=204, responses=problems(403, 404, 409), dependencies=WRITES)
def delete_sweep(sweep_id: SweepId, service: Service, caller: Admin) -> None:
    """Remove an ended sweep with its jobs."""
    with service.database.writing() as connection:
        sweeps.delete(connection, caller.project, sweep_id)
