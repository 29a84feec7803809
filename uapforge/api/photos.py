"""Tries a job's δ on one photo: beside the API, so that it waits for no worker, and stores nothing."""

from anyio import fail_after
from fastapi import APIRouter, Request

from uapforge.api.assets import RAW_BODY
from uapforge.api.context import JobId, Service, Submitter
from uapforge.api.problems import problems
from uapforge.errors import BusyError
from uapforge.schemas.results import Example

router = APIRouter(prefix="/v1/jobs", tags=["results"])
_MOST_SECONDS = 120


@router.post(
    "/{job_id}/try",
    responses=problems(403, 404, 409, 413),
    openapi_extra={"requestBody": RAW_BODY},
    max_body_size=2**26,
)
async def try_on_photo(job_id: JobId, request: Request, service: Service, caller: Submitter) -> Example:
    """The body is an image. Gives the job's own model's answers without and with δ, after the job's processing."""
    async with service.queues["photos"].turn(caller.project):
        try:
            with fail_after(_MOST_SECONDS):
                arguments = service.settings, caller.project, job_id, await request.body()
                example: Example = await service.in_process("uapforge.service.photo_trial:try_photo", *arguments)
        except TimeoutError:
            raise BusyError(f"the model gave no answer within {_MOST_SECONDS} s") from None
    return example
