"""The large values of a job, kept apart so that the queue's rows stay small."""

import zlib
from typing import Literal

import sqlalchemy as sa
from sqlalchemy import Connection

from uapforge.db.database import upsert
from uapforge.db.tables import artifacts, jobs
from uapforge.files import origins, perturbations
from uapforge.schemas.results import Origin, Result

Name = Literal["delta", "origin", "result", "evidence"]
_PART_BYTES = 2**26
"""Postgres sends a value as text of twice its size, and drops the connection past a gigabyte."""
_ONE = sa.select(artifacts.c.data).filter_by(job_id=sa.bindparam("job_id"), name=sa.bindparam("name"))


def put(connection: Connection, job_id: str, name: Name, data: bytes) -> None:
    upsert(connection, artifacts, job_id=job_id, name=name, data=zlib.compress(data, 1))


def get(connection: Connection, job_id: str, name: Name) -> bytes | None:
    data = connection.scalar(_ONE, {"job_id": job_id, "name": name})
    return None if data is None else zlib.decompress(data)


def drop(connection: Connection, job_id: str, *names: Name) -> None:
    connection.execute(artifacts.delete().where(artifacts.c.job_id == job_id, artifacts.c.name.in_(names)))


def put_checkpoint(connection: Connection, job_id: str, state: bytes) -> None:
    """It is mostly floats, which do not compress; level 0 only wraps them."""
    drop_checkpoint(connection, job_id)
    for start in range(0, len(state), _PART_BYTES):
        part = zlib.compress(memoryview(state)[start : start + _PART_BYTES], 0)
        connection.execute(artifacts.insert(), {"job_id": job_id, "name": f"checkpoint {start:012}", "data": part})


def checkpoint(connection: Connection, job_id: str) -> bytes | None:
    parts = connection.scalars(sa.select(artifacts.c.data).where(_checkpoint_of(job_id)).order_by(artifacts.c.name))
    return b"".join(map(zlib.decompress, parts)) or None


def drop_checkpoint(connection: Connection, job_id: str) -> None:
    connection.execute(artifacts.delete().where(_checkpoint_of(job_id)))


def _checkpoint_of(job_id: str) -> sa.ColumnElement[bool]:
    return sa.and_(artifacts.c.job_id == job_id, artifacts.c.name.startswith("checkpoint"))


def origin(connection: Connection, job_id: str) -> Origin | None:
    """Of the job's δ. One from before origins were kept has what its result or spec tells."""
    if data := get(connection, job_id, "origin"):
        return Origin.model_validate_json(data)
    spec = connection.scalar(sa.select(jobs.c.spec).where(jobs.c.id == job_id))
    if not spec or spec.get("harden"):
        return None
    if data := get(connection, job_id, "result"):
        return origins.of_result(Result.model_validate_json(data))
    return Origin(models={spec["model"]: ""}, processing=spec["processing"], finished=False, patch=spec.get("patch"))


def perturbation(connection: Connection, job_id: str) -> bytes | None:
    """The job's δ with its origin, as a safetensors file."""
    known = origin(connection, job_id)  # first, so that a job that ends meanwhile cannot vouch for a partial δ
    data = get(connection, job_id, "delta")
    return data and origins.as_safetensors(perturbations.decode(data), known)
