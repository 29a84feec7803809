"""Reading and deleting a project's jobs. Another project's job is not found."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row

from uapforge.db import artifacts, assets, projects, workers
from uapforge.db.database import Now
from uapforge.db.tables import events, jobs, labels, sweeps
from uapforge.errors import ConflictError, NotFoundError
from uapforge.files import perturbations
from uapforge.files.perturbations import Delta
from uapforge.pipelines.checks import Run
from uapforge.pipelines.decision import without_pictures
from uapforge.schemas.bodies import Event, Job, ListedJob, Page
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import CurvePoint, Evidence, Result

_BY_ID = jobs.select().where(jobs.c.id == sa.bindparam("id"))  # built once, for every poll


def row_of(connection: Connection, project: str, job_id: str) -> Row[Any]:
    row = connection.execute(_BY_ID, {"id": job_id}).first()
    if not row or row.project != project:
        raise NotFoundError(f"there is no job {job_id!r}")
    return row


def get(connection: Connection, project: str, job_id: str) -> Job:
    row = row_of(connection, project, job_id)
    stored = artifacts.get(connection, job_id, "result") if row.status == "succeeded" else None
    waiting: dict[str, Any] = {}
    if row.status == "queued":
        ahead = sa.tuple_(jobs.c.turn, jobs.c.seq) <= (row.turn, row.seq)
        count = sa.select(sa.func.count()).where(jobs.c.status == "queued", jobs.c.project == project, ahead)
        waiting["queue_position"] = connection.scalar(count)
        waiting["notice"] = row.outage
        if not workers.any_alive(connection):
            waiting["notice"] = "no worker is running; the job starts when one does (`uapforge worker`)"
    kind = HardeningResult if row.spec.get("harden") else Result
    return Job(**row._asdict(), result=stored and kind.model_validate_json(stored), **waiting)


def artifact(connection: Connection, project: str, job_id: str, name: artifacts.Name) -> bytes:
    row = row_of(connection, project, job_id)
    if (data := artifacts.get(connection, job_id, name)) is None:
        cause = "it hardens a model" if row.spec.get("harden") else f"its status is {row.status}"
        raise ConflictError(f"job {job_id} has no {name}: {cause}")
    return data


def delta(connection: Connection, project: str, job_id: str) -> Delta:
    return perturbations.decode(artifact(connection, project, job_id, "delta"))


def run_of(connection: Connection, project: str, job_id: str) -> Run:
    """Of an attack that has succeeded, without its pictures."""
    evidence = Evidence.model_validate_json(artifact(connection, project, job_id, "evidence"))
    result = Result.model_validate_json(artifact(connection, project, job_id, "result"))
    return without_pictures(Run(result, evidence, job=job_id))


def page(
    connection: Connection,
    project: str,
    found_by: Sequence[str],
    words: Sequence[str],
    equal: Mapping[str, str | None],
    before: int | None,
    limit: int,
) -> Page[ListedJob]:
    """Newest first. The cursor is a position, so pages neither skip nor repeat while jobs arrive.

    A job has each label of `found_by`, each of `words` within a label or at the start of its id, and `equal` columns.
    """
    query, seq = jobs.select(), jobs.c.seq
    if found_by:  # walk the first label's index, and look the others up
        query = query.join(labels).where(labels.c.project == project, labels.c.label == found_by[0])
        seq, other = labels.c.seq, labels.alias()
        query = query.where(*(sa.exists().where(other.c.job_id == jobs.c.id, other.c.label == x) for x in found_by[1:]))
    query = query.where(*(jobs.c[name] == value for name, value in {**equal, "project": project}.items() if value))
    query = query.where(*map(_mentions, words))
    if before is not None:
        query = query.where(seq < before)
    rows = connection.execute(query.order_by(seq.desc()).limit(limit + 1)).all()
    items = [ListedJob(**row._asdict(), result=row.headline) for row in rows[:limit]]
    return Page[ListedJob](items=items, next=str(rows[limit - 1].seq) if len(rows) > limit else None)


def _mentions(word: str) -> sa.ColumnElement[bool]:
    any_label, escaped = labels.alias(), re.sub(r"([%_/])", r"/\1", word.lower())
    within = sa.func.lower(any_label.c.label).like(f"%:%{escaped}%", "/")
    return sa.or_(jobs.c.id.like(f"{escaped}%", "/"), sa.exists().where(any_label.c.job_id == jobs.c.id, within))


def events_after(connection: Connection, job_id: str, seq: int) -> Sequence[Row[Any]]:
    return connection.execute(
        events.select().where(events.c.job_id == job_id, events.c.seq > seq).order_by(events.c.seq)
    ).all()


def last_events(connection: Connection, job_ids: Iterable[str]) -> dict[str, int]:
    rows = connection.execute(sa.select(jobs.c.id, jobs.c.last_event).where(jobs.c.id.in_(list(job_ids))))
    return {row.id: row.last_event for row in rows}


def curve(connection: Connection, job_id: str) -> list[CurvePoint]:
    points: list[CurvePoint] = []
    with_points = sa.select(events.c.data).where(events.c.job_id == job_id, events.c.data.contains('"points":[{'))
    for data in connection.scalars(with_points.order_by(events.c.seq)):
        for point in Event.model_validate_json(data).points:
            while points and points[-1].step >= point.step:  # work that a resumed job did again
                points.pop()
            points.append(point)
    return points


def counts(connection: Connection, project: str) -> dict[str, int]:
    query = sa.select(jobs.c.status, sa.func.count()).where(jobs.c.project == project).group_by(jobs.c.status)
    return {row[0]: row[1] for row in connection.execute(query)}


def delete(connection: Connection, project: str, job_id: str) -> None:
    projects.lock(connection, project)
    row = row_of(connection, project, job_id)
    if row.finished_at is None:
        raise ConflictError(f"job {job_id} is {row.status}; cancel it first")
    if row.sweep_id:
        raise ConflictError(f"job {job_id} is part of sweep {row.sweep_id}; delete the sweep")
    assets.refuse_if_pinned(connection, job_id, f"job {job_id}")
    connection.execute(jobs.delete().where(jobs.c.id == job_id))


def delete_older(connection: Connection, seconds: float) -> int:
    """Some of the jobs that ended so long ago. A sweep goes whole, once all its jobs may."""
    other = jobs.alias()

    def old(table: sa.FromClause) -> sa.ColumnElement[bool]:
        pinned = assets.is_pinned(table.c.id)
        return sa.and_(table.c.finished_at.is_not(None), table.c.finished_at < Now() - seconds, ~pinned)

    sweep_lives = sa.exists().where(other.c.sweep_id == jobs.c.sweep_id, ~old(other)).correlate(jobs)
    doomed = connection.scalars(sa.select(jobs.c.id).where(old(jobs), ~sweep_lives).limit(1000)).all()
    connection.execute(jobs.delete().where(jobs.c.id.in_(doomed)))
    connection.execute(sweeps.delete().where(~sa.exists().where(jobs.c.sweep_id == sweeps.c.id)))
    return len(doomed)
