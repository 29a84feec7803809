"""Every change of a job's status after its submission.

A claim is a lease. Each later write names the claim's number, so a worker that lost its lease can
write nothing: its functions here return False.
"""

import json
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from uapforge.db import artifacts, assets, measurements
from uapforge.db.database import Now
from uapforge.db.projects import lock as lock_project
from uapforge.db.tables import events, jobs, pins, projects
from uapforge.errors import UapforgeError
from uapforge.schemas.bodies import Event, Failure, Headline, Progress, Status
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import CurvePoint, Evidence, Origin, Result

ATTEMPTS = 3
UNFINISHED = jobs.c.status.in_(("queued", "running"))
_PAST_OUTAGE = {"outage": None, "outage_since": None}
_other = jobs.alias("other")
_CLAIMABLE = sa.and_(
    jobs.c.status == "queued",
    jobs.c.held_until <= Now(),
    ~sa.exists()
    .where(  # a job that needs another's δ waits for it
        pins.c.job_id == jobs.c.id, _other.c.id == pins.c.needs, _other.c.finished_at.is_(None)
    )
    .correlate(jobs),
)


@dataclass(frozen=True)
class Claim:
    job_id: str
    project: str
    number: int
    attempt: int
    spec: dict[str, Any]
    inputs: list[dict[str, Any]]

    @property
    def held(self) -> ColumnElement[bool]:
        return sa.and_(jobs.c.id == self.job_id, jobs.c.claims == self.number, jobs.c.status == "running")


def claimable(connection: Connection, most: int) -> int:
    return len(connection.execute(sa.select(jobs.c.seq).where(_CLAIMABLE).limit(most)).all())


def claim(connection: Connection, worker: str, lease_seconds: float) -> Claim | None:
    """The next job of the project that has the fewest running and has waited longest."""
    running = sa.select(sa.func.count()).where(jobs.c.status == "running", jobs.c.project == projects.c.name)
    waiting = sa.exists().where(jobs.c.status == "queued", jobs.c.project == projects.c.name)
    in_turn = sa.select(projects.c.name).where(waiting).order_by(running.scalar_subquery(), projects.c.served_at)
    for project in connection.scalars(in_turn).all():
        connection.execute(projects.update().where(projects.c.name == project).values(served_at=Now()))
        first = sa.select(jobs.c.seq).where(_CLAIMABLE, jobs.c.project == project).order_by(jobs.c.turn, jobs.c.seq)
        row = _change(
            connection,
            jobs.c.seq == first.limit(1).with_for_update(skip_locked=True).correlate(None).scalar_subquery(),
            Event(status="running"),
            worker=worker,
            held_until=Now() + lease_seconds,
            attempt=jobs.c.attempt + 1,
            claims=jobs.c.claims + 1,
            resumed_from_step=jobs.c.checkpoint_step,
            started_at=sa.func.coalesce(jobs.c.started_at, Now()),
        )
        if row:
            return Claim(row.id, row.project, row.claims, row.attempt, row.spec, row.inputs)
    return None


def heartbeat(connection: Connection, claim: Claim, lease_seconds: float) -> bool:
    return bool(connection.execute(jobs.update().where(claim.held).values(held_until=Now() + lease_seconds)).rowcount)


def report(
    connection: Connection, claim: Claim, progress: Progress, points: list[CurvePoint], delta: bytes | None
) -> bool:
    event = Event(status="running", progress=progress, points=points)
    held = _change(connection, claim.held, event, "progress", progress=progress.model_dump())
    if held and delta:
        artifacts.put(connection, claim.job_id, "delta", delta)
    return bool(held)


def begin_fitting(connection: Connection, claim: Claim, origin: Origin) -> bool:
    held = connection.execute(jobs.update().where(claim.held).values(_PAST_OUTAGE)).rowcount
    if held:
        artifacts.put(connection, claim.job_id, "origin", origin.model_dump_json().encode())
    return bool(held)


def checkpoint(connection: Connection, claim: Claim, step: int, state: bytes) -> bool:
    held = connection.execute(jobs.update().where(claim.held).values(checkpoint_step=step, **_PAST_OUTAGE)).rowcount
    if held:
        artifacts.put_checkpoint(connection, claim.job_id, state)
    return bool(held)


def finish(
    connection: Connection, claim: Claim, result: Result, evidence: Evidence, delta: bytes, origin: Origin | None
) -> bool:
    if held := _succeed(connection, claim, result):
        artifacts.put(connection, claim.job_id, "delta", delta)
        artifacts.put(connection, claim.job_id, "evidence", evidence.model_dump_json().encode())
    if held and origin:
        artifacts.put(connection, claim.job_id, "origin", origin.model_dump_json().encode())
    return held


def finish_hardening(connection: Connection, claim: Claim, result: HardeningResult, key: str) -> bool:
    """The model under that reserved `key` gets its name with the job's end, or never."""
    assert result.stored_as
    lock_project(connection, claim.project)
    if held := _succeed(connection, claim, result):
        copy = assets.name_reserved(connection, claim.project, "model", result.stored_as, key)
        if copy.sha256 != measurements.weights_of(claim.inputs[0]):
            measurements.add(connection, claim.project, claim.job_id, copy.sha256, result.after)
    else:
        assets.abandon(connection, key)
    return held


def _succeed(connection: Connection, claim: Claim, result: Result | HardeningResult) -> bool:
    last = connection.scalar(sa.select(jobs.c.progress).where(jobs.c.id == claim.job_id)) or {}
    progress = last | {"phase": "done", "fraction": 1, "eta_seconds": 0}
    if held := _end(connection, claim.held, "succeeded", headline=Headline.of(result).model_dump(), progress=progress):
        artifacts.put(connection, claim.job_id, "result", result.model_dump_json().encode())
        attack = result.before if isinstance(result, HardeningResult) else result
        measurements.add(connection, claim.project, claim.job_id, measurements.weights_of(claim.inputs[0]), attack)
    return held


def fail(connection: Connection, claim: Claim, failure: Failure) -> bool:
    return _end(connection, claim.held, "failed", failure)


def retry(connection: Connection, claim: Claim, cause: str, wait_seconds: float) -> bool:
    """After a fault that may not recur. The last attempt fails the job."""
    return _retry(connection, claim.held, claim.attempt, cause, wait_seconds)


def wait_out(connection: Connection, claim: Claim, outage: str, most_seconds: float) -> bool:
    """An outage uses no attempt. The pauses grow with it, and the job fails once it has lasted `most_seconds`."""
    since = sa.func.coalesce(jobs.c.outage_since, Now())
    lasted = connection.scalar(sa.select(Now() - since).where(claim.held)) or 0
    if lasted >= most_seconds:
        return fail(connection, claim, Failure(kind=UapforgeError.kind, message=f"{outage}; waited {lasted:,.0f} s"))
    event = Event(status="queued", message=f"{outage}; the job waits for it")
    again = {"attempt": jobs.c.attempt - 1, "held_until": Now() + min(30, 1 + lasted / 4)}
    return bool(_change(connection, claim.held, event, None, outage=event.message, outage_since=since, **again))


def hand_back(connection: Connection, claim: Claim) -> bool:
    """A worker that is told to stop gives the attempt back."""
    event = Event(status="queued", message="the worker was stopped; another goes on from the last checkpoint")
    return bool(_change(connection, claim.held, event, attempt=jobs.c.attempt - 1, held_until=0))


def requeue_expired(connection: Connection) -> list[str]:
    expired = sa.and_(jobs.c.status == "running", jobs.c.held_until < Now())
    rows = connection.execute(
        sa.select(jobs.c.id, jobs.c.attempt).where(expired).with_for_update(skip_locked=True)
    ).all()
    for row in rows:
        _retry(connection, jobs.c.id == row.id, row.attempt, "the worker stopped answering", 0)
    return [row.id for row in rows]


def cancel(connection: Connection, job_id: str) -> bool:
    """At once: the job keeps its latest δ, and its worker learns of it at its next write."""
    return _end(connection, sa.and_(jobs.c.id == job_id, UNFINISHED), "cancelled")


def _retry(connection: Connection, which: ColumnElement[bool], attempt: int, cause: str, wait_seconds: float) -> bool:
    if attempt >= ATTEMPTS:
        failure = Failure(kind=UapforgeError.kind, message=f"gave up after {ATTEMPTS} attempts: {cause}")
        return _end(connection, which, "failed", failure)
    return bool(_change(connection, which, Event(status="queued", message=cause), held_until=Now() + wait_seconds))


def _end(
    connection: Connection,
    which: ColumnElement[bool],
    status: Status,
    failure: Failure | None = None,
    **values: Any,
) -> bool:
    event = Event(status=status, message=failure and failure.message)
    row = _change(connection, which, event, finished_at=Now(), error=failure and failure.model_dump(), **values)
    if row:
        artifacts.drop_checkpoint(connection, row.id)
        if failure:  # a δ from a broken set-up must not be mistaken for a result
            artifacts.drop(connection, row.id, "delta", "origin")
        connection.execute(pins.delete().where(pins.c.job_id == row.id))
    return bool(row)


def _change(
    connection: Connection, which: ColumnElement[bool], event: Event, name: str | None = None, **values: Any
) -> sa.Row[Any] | None:
    """Update one job and log the event. The row's lock keeps a job's events in order."""
    update = jobs.update().where(which).values(status=event.status, last_event=jobs.c.last_event + 1, **values)
    row = connection.execute(update.returning(jobs)).first()
    if row:
        log_event(connection, row.id, row.last_event, event, name)
    return row


def log_event(connection: Connection, job_id: str, seq: int, event: Event, name: str | None = None) -> None:
    data = json.dumps(event.model_dump(), separators=(",", ":"))  # ASCII, so Postgres takes any message
    connection.execute(events.insert().values(job_id=job_id, seq=seq, name=name or event.status, data=data))
