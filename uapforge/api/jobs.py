"""Submitting, following, cancelling and deleting jobs."""

import logging
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse

from uapforge.api.context import DOWNLOADS, POLLS, WRITES, Admin, IdempotencyKey, JobId, Reader, Service, Submitter
from uapforge.api.problems import problems
from uapforge.db import ids, jobs, queue, submissions
from uapforge.errors import ConflictError, parsed, printable
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.suggestion import suggested_policy
from uapforge.schemas.bodies import Job, ListedJob, Page, Status
from uapforge.schemas.fields import Reference, Text
from uapforge.schemas.options import PriorName
from uapforge.schemas.results import Record
from uapforge.schemas.spec import JobSpec

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_BASE = {"model": "timm/resnet18.tv_in1k", "dataset": "photos"}
_EXAMPLES = {
    "Defaults": _BASE,
    "L2, with a prior": _BASE | {"norm": "l2", "xi": "2000/255", "prior": {"type": "history", "topk_ratio": 0.5}},
    "Targeted, in a minute": _BASE | {"target": "jigsaw puzzle", "budget": {"seconds": 60}},
    "Score a stored δ after JPEG": _BASE | {"perturbation": "published", "processing": {"jpeg_quality": 75}},
    "Harden a copy of the model": _BASE | {"harden": {}},
    "Without any images": {"model": _BASE["model"], "data_free": True},
}


class Filters(Record):
    status: Status | None = None
    model: Reference | None = None
    dataset: Reference | None = None
    prior: PriorName | None = None
    tag: list[Reference] = []
    """A word, or `key=value`. A job must have all that are given."""
    sweep: Text | None = None
    gate: Text | None = None
    search: Annotated[str, Query(max_length=500)] = ""
    """Words that a job must have, in any case: within its model, dataset, prior or tags, or as its id's start."""
    cursor: Annotated[int, Query(ge=0, lt=2**62)] | None = None
    """The `next` of the page before."""
    limit: Annotated[int, Query(ge=1, le=500)] = 20


@router.post("", status_code=202, responses=problems(403, 409, 429), dependencies=WRITES)
def submit_job(
    spec: Annotated[JobSpec, Body(openapi_examples={name: {"value": value} for name, value in _EXAMPLES.items()})],
    service: Service,
    caller: Submitter,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queue a job. It is safe once this answers, even if the broker is down."""
    with service.database.writing() as connection:
        job_id = submissions.submit_job(connection, service.settings, caller.project, spec, idempotency_key)
        job = jobs.get(connection, caller.project, job_id)
    service.reconciler.waking.nudge()
    log.info("submitted by %s of %s", caller.name, caller.project, extra={"job_id": job_id})
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    return job


@router.get("", dependencies=POLLS)
def list_jobs(filters: Annotated[Filters, Query()], service: Service, caller: Reader) -> Page[ListedJob]:
    """Newest first, each with the headline figures of its result."""
    found_by = [f"tag:{tag}" for tag in filters.tag[:32]]
    found_by += [f"{key}:{value}" for key in ("model", "dataset", "prior") if (value := getattr(filters, key))]
    words = [*map(printable, filters.search.split()[:16])]
    with service.database.reading() as connection:
        equal: dict[str, str | None] = {"status": filters.status}
        equal["sweep_id"] = filters.sweep and ids.in_full(connection, caller.project, "sweep", filters.sweep)
        equal["gate_id"] = filters.gate and ids.in_full(connection, caller.project, "gate", filters.gate)
        return jobs.page(connection, caller.project, found_by, words, equal, filters.cursor, filters.limit)


@router.get("/{job_id}", responses=problems(404), dependencies=POLLS)
def show_job(job_id: JobId, service: Service, caller: Reader) -> Job:
    """Its status and progress, and its result or error once it has ended."""
    with service.database.reading() as connection:
        return jobs.get(connection, caller.project, job_id)


@router.get("/{job_id}/spec", responses=problems(404), dependencies=DOWNLOADS)
def show_shortest_spec(job_id: JobId, service: Service, caller: Reader) -> dict[str, Any]:
    """Its spec without the defaults, to change and submit again."""
    with service.database.reading() as connection:
        return parsed(JobSpec, jobs.row_of(connection, caller.project, job_id).spec).shortest()


@router.get("/{job_id}/policy", responses=problems(404, 409), dependencies=DOWNLOADS)
def suggest_policy(job_id: JobId, service: Service, caller: Reader) -> Policy:
    """A gate's policy for this job's threat, with limits suggested from its result."""
    with service.database.reading() as connection:
        return suggested_policy([jobs.run_of(connection, caller.project, job_id).result])


_STREAM = 'id: 2\nevent: running\ndata: {"status":"running","progress":null,"points":[],"message":null}\n\n'


@router.get(
    "/{job_id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {"example": _STREAM}}}} | problems(404),
    dependencies=POLLS,
)
def follow_job(
    job_id: JobId, request: Request, service: Service, caller: Reader, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> Response:
    """Server-Sent Events from the first, or after `Last-Event-ID`. Ends with the job, or with the token."""
    with service.database.reading() as connection:
        jobs.row_of(connection, caller.project, job_id)  # now, while a 404 can still be sent
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(service.feed.stream(job_id, last_event_id, request.state.token_hash), headers=headers)


@router.post("/{job_id}/cancel", responses=problems(403, 404, 409), dependencies=WRITES)
def cancel_job(job_id: JobId, service: Service, caller: Submitter) -> Job:
    """The job keeps its curve and its latest δ, unscored. Cancelling twice is no error."""
    with service.database.writing() as connection:
        jobs.row_of(connection, caller.project, job_id)
        queue.cancel(connection, job_id)
        job = jobs.get(connection, caller.project, job_id)
    if job.status != "cancelled":
        raise ConflictError(f"job {job_id} has already {job.status}")
    return job


@router.delete("/{job_id}", status_code=204, responses=problems(403, 404, 409), dependencies=WRITES)
def delete_job(job_id: JobId, service: Service, caller: Admin) -> None:
    """Remove an ended job with its δ, curve and result."""
    with service.database.writing() as connection:
        jobs.delete(connection, caller.project, job_id)
