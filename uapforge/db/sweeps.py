"""Reading, cancelling and deleting a project's sweeps."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row

from uapforge.db import assets, projects, queue
from uapforge.db.jobs import curve
from uapforge.db.tables import jobs, sweeps
from uapforge.errors import ConflictError, NotFoundError
from uapforge.pipelines.sweeps import Member, Sweep, SweepSpec, summarise
from uapforge.schemas.bodies import Headline


def _rows(connection: Connection, project: str, sweep_id: str) -> tuple[Row[Any], Sequence[Row[Any]]]:
    """The sweep's, and its jobs'."""
    sweep = connection.execute(sweeps.select().where(sweeps.c.id == sweep_id, sweeps.c.project == project)).first()
    if sweep is None:
        raise NotFoundError(f"there is no sweep {sweep_id!r}")
    columns = jobs.c["id", "cell", "status", "headline", "error", "finished_at"]
    members = connection.execute(sa.select(*columns).where(jobs.c.sweep_id == sweep_id).order_by(jobs.c.seq)).all()
    return sweep, members


def get(connection: Connection, project: str, sweep_id: str, curves: bool = True) -> Sweep:
    sweep, rows = _rows(connection, project, sweep_id)
    request = SweepSpec.model_validate(sweep.request)
    curves &= request.form == "grid"
    members = [
        Member(
            row.id,
            row.cell,
            row.status,
            row.headline and Headline(**row.headline),
            curve(connection, row.id) if curves and row.headline else [],
            row.error and row.error["message"],
        )
        for row in rows
    ]
    return summarise(sweep_id, request, members, datetime.fromtimestamp(sweep.created_at, UTC))


def newest(connection: Connection, project: str, offset: int, limit: int) -> list[Sweep]:
    ids = sa.select(sweeps.c.id).where(sweeps.c.project == project).order_by(sweeps.c.created_at.desc())
    return [
        get(connection, project, each, curves=False)
        for each in connection.scalars(ids.offset(offset).limit(limit)).all()
    ]


def cancel(connection: Connection, project: str, sweep_id: str) -> None:
    for row in _rows(connection, project, sweep_id)[1]:
        queue.cancel(connection, row.id)


def delete(connection: Connection, project: str, sweep_id: str) -> None:
    projects.lock(connection, project)
    for row in _rows(connection, project, sweep_id)[1]:
        if row.finished_at is None:
            raise ConflictError(f"sweep {sweep_id} has unfinished jobs; cancel it first")
        assets.refuse_if_pinned(connection, row.id, f"the δ of job {row.id}")
    connection.execute(jobs.delete().where(jobs.c.sweep_id == sweep_id))
    connection.execute(sweeps.delete().where(sweeps.c.id == sweep_id))
