"""Reading, ending and deleting a project's gates."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row

from uapforge.db import assets, projects, queue
from uapforge.db.database import Now
from uapforge.db.tables import gate_pins, gates, jobs
from uapforge.errors import ConflictError, NotFoundError
from uapforge.pipelines.decision import EXIT_CODES, Decision, Gate, GateJob, GateStatus, ListedGate
from uapforge.schemas.bodies import Failure, Page

_LISTED = sa.select(*gates.c["seq", "weights", *ListedGate.model_fields])


def row_of(connection: Connection, project: str, gate_id: str) -> Row[Any]:
    if not (row := connection.execute(gates.select().where(gates.c.id == gate_id, gates.c.project == project)).first()):
        raise NotFoundError(f"there is no gate {gate_id!r}")
    return row


def job_rows(connection: Connection, gate_id: str) -> Sequence[Row[Any]]:
    columns = jobs.c["id", "cell", "status", "error", "finished_at"]
    return connection.execute(sa.select(*columns).where(jobs.c.gate_id == gate_id).order_by(jobs.c.seq)).all()


def get(connection: Connection, project: str, gate_id: str) -> Gate:
    row = row_of(connection, project, gate_id)
    members = [GateJob(name=job.cell["name"], id=job.id, status=job.status) for job in job_rows(connection, gate_id)]
    return Gate(**row._asdict(), jobs=members)


def decision(connection: Connection, project: str, gate_id: str) -> Decision:
    if not (row := row_of(connection, project, gate_id)).decision:
        raise ConflictError(f"gate {gate_id} has no verdict: its status is {row.status}")
    return Decision.model_validate(row.decision)


def page(
    connection: Connection, project: str, model: str | None, status: GateStatus | None, before: int | None, limit: int
) -> Page[ListedGate]:
    equal = {"project": project, "model": model, "status": status}
    query = _LISTED.where(*(gates.c[name] == value for name, value in equal.items() if value))
    if before is not None:
        query = query.where(gates.c.seq < before)
    rows = connection.execute(query.order_by(gates.c.seq.desc()).limit(limit + 1)).all()
    items = [ListedGate(**row._asdict()) for row in rows[:limit]]
    return Page[ListedGate](items=items, next=str(rows[limit - 1].seq) if len(rows) > limit else None)


def latest_decided(connection: Connection, project: str, weights: Collection[str]) -> dict[str, ListedGate]:
    decided = sa.and_(gates.c.project == project, gates.c.weights.in_(weights), gates.c.status.in_(EXIT_CODES))
    latest = sa.select(sa.func.max(gates.c.seq)).where(decided).group_by(gates.c.weights).correlate(None)
    return {
        row.weights: ListedGate(**row._asdict()) for row in connection.execute(_LISTED.where(gates.c.seq.in_(latest)))
    }


def waiting(connection: Connection) -> Sequence[Row[Any, Any]]:
    """The project and id of each running gate whose jobs have all ended."""
    busy = sa.exists().where(jobs.c.gate_id == gates.c.id, jobs.c.finished_at.is_(None))
    return connection.execute(sa.select(gates.c.project, gates.c.id).where(gates.c.status == "running", ~busy)).all()


def decide(connection: Connection, gate_id: str, decided: Decision) -> None:
    record = decided.model_copy(update={"id": gate_id}).model_dump(mode="json")
    _end(connection, gate_id, decided.verdict, decision=record, finding=decided.cause)


def fail(connection: Connection, gate_id: str, failure: Failure) -> None:
    _end(connection, gate_id, "error", error=failure.model_dump(), finding=failure.message)


def cancel(connection: Connection, project: str, gate_id: str) -> None:
    projects.lock(connection, project)
    if (status := row_of(connection, project, gate_id).status) not in ("running", "cancelled"):
        raise ConflictError(f"gate {gate_id} has already ended: its status is {status}")
    _end(connection, gate_id, "cancelled")
    for job in job_rows(connection, gate_id):
        queue.cancel(connection, job.id)


def _end(connection: Connection, gate_id: str, status: GateStatus, **values: Any) -> None:
    if status not in EXIT_CODES:  # with no verdict, sending it again should try again
        values["idempotency_key"] = None
    running = gates.update().where(gates.c.id == gate_id, gates.c.status == "running")
    connection.execute(running.values(status=status, finished_at=Now(), earlier=[], **values))
    connection.execute(gate_pins.delete().where(gate_pins.c.gate_id == gate_id))


def delete(connection: Connection, project: str, gate_id: str) -> None:
    projects.lock(connection, project)
    if row_of(connection, project, gate_id).status == "running":
        raise ConflictError(f"gate {gate_id} is running; cancel it first")
    for job in job_rows(connection, gate_id):
        assets.refuse_if_pinned(connection, job.id, f"the δ of job {job.id}")
    connection.execute(jobs.delete().where(jobs.c.gate_id == gate_id))
    connection.execute(gates.delete().where(gates.c.id == gate_id))
