"""Gates: a model judged by a policy, and kept as a record."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Query, Response

from uapforge.api import rendering
from uapforge.api.context import DOWNLOADS, POLLS, WRITES, Admin, GateId, IdempotencyKey, Reader, Service, Submitter
from uapforge.api.downloads import file_response, sends
from uapforge.api.problems import problems
from uapforge.db import gates, submissions
from uapforge.pipelines.decision import Gate, GateSpec, GateStatus, ListedGate
from uapforge.report.gates import hardening_spec
from uapforge.schemas.bodies import Page
from uapforge.schemas.fields import Reference

router = APIRouter(prefix="/v1/gates", tags=["gates"])
_POLICY = {"spec": {"dataset": "photos"}, "min_clean_accuracy": 0.8}
_THREATS = [{"xi": "4/255", "max_fooling_rate": 0.1}, {"patch": {"size": 48}, "max_fooling_rate": 0.3}]
_EXAMPLES = {
    "One limit": {"model": "candidate", "policy": _POLICY | {"max_fooling_rate": 0.3}},
    "Two threats": {"model": "candidate", "policy": _POLICY | {"threats": _THREATS}},
    "Against a baseline": {"model": "candidate", "baseline": "released", "policy": _POLICY | {"max_regression": 0.02}},
}


@router.post("", status_code=202, responses=problems(403, 409, 429), dependencies=WRITES, max_body_size=2**25)
def submit_gate(
    request: Annotated[GateSpec, Body(openapi_examples={name: {"value": value} for name, value in _EXAMPLES.items()})],
    service: Service,
    caller: Submitter,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Gate:
    """Start a gate. The service runs it to its end, on what the names mean now, whether or not anyone waits."""
    request.check("policy.")
    with service.database.writing() as connection:
        gate_id = submissions.submit_gate(connection, service.settings, caller.project, request, idempotency_key)
        gate = gates.get(connection, caller.project, gate_id)
    service.reconciler.gating.nudge()
    response.headers["Location"] = f"/v1/gates/{gate_id}"
    return gate


@router.get("", dependencies=POLLS)
def list_gates(
    service: Service,
    caller: Reader,
    model: Reference | None = None,
    status: GateStatus | None = None,
    cursor: Annotated[int | None, Query(ge=0, lt=2**62)] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 20,
) -> Page[ListedGate]:
    """Newest first."""
    with service.database.reading() as connection:
        return gates.page(connection, caller.project, model, status, cursor, limit)


@router.get("/{gate_id}", responses=problems(404), dependencies=POLLS)
def show_gate(gate_id: GateId, service: Service, caller: Reader) -> Gate:
    """Its status and its jobs so far, and its decision or error once it has ended."""
    with service.database.reading() as connection:
        return gates.get(connection, caller.project, gate_id)


@router.get("/{gate_id}/report", response_class=Response, responses=sends("html", "md", "junit") | problems(404, 409))
async def download_gate_report(
    gate_id: GateId, service: Service, caller: Reader, format: Literal["html", "md", "junit"] = "html"
) -> Response:
    """The record: as one self-contained page, as Markdown, or for a CI system."""
    return file_response(await service.render(rendering.gate_report, caller.project, gate_id, format), format)


@router.get("/{gate_id}/hardening", responses=problems(404, 409), dependencies=DOWNLOADS)
def suggest_hardening(gate_id: GateId, service: Service, caller: Reader) -> dict[str, Any] | None:
    """The job that hardens the model against the threat that it failed under; null if none would help."""
    with service.database.reading() as connection:
        spec = hardening_spec(gates.decision(connection, caller.project, gate_id))
    return spec and spec | {"harden": {}}


@router.post("/{gate_id}/cancel", responses=problems(403, 404, 409), dependencies=WRITES)
def cancel_gate(gate_id: GateId, service: Service, caller: Submitter) -> Gate:
    """It ends with no verdict."""
    with service.database.writing() as connection:
        gates.cancel(connection, caller.project, gate_id)
        return gates.get(connection, caller.project, gate_id)


@router.delete("/{gate_id}", status_code=204, responses=problems(403, 404, 409), dependencies=WRITES)
def delete_gate(gate_id: GateId, service: Service, caller: Admin) -> None:
    """Remove an ended gate with its jobs."""
    with service.database.writing() as connection:
        gates.delete(connection, caller.project, gate_id)
