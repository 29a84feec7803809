"""Which workers are alive."""

import sqlalchemy as sa
from sqlalchemy import Connection

from uapforge.db.database import Now, upsert
from uapforge.db.tables import jobs, workers
from uapforge.schemas.bodies import Worker

_ALIVE = workers.c.alive_until > Now()
_HOLDS = sa.and_(jobs.c.status == "running", jobs.c.worker == workers.c.id)


def announce(connection: Connection, worker: str, device: str, lease_seconds: float) -> None:
    upsert(connection, workers, id=worker, device=device, seen_at=Now(), alive_until=Now() + lease_seconds)


def retire(connection: Connection, worker: str) -> None:
    connection.execute(workers.delete().where(sa.or_(workers.c.id == worker, ~_ALIVE)))


def any_alive(connection: Connection) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(_ALIVE))))


def any_idle(connection: Connection) -> bool:
    return bool(connection.scalar(sa.select(workers.c.id).where(_ALIVE, ~sa.exists().where(_HOLDS)).limit(1)))


def list_alive(connection: Connection, project: str) -> list[Worker]:
    query = sa.select(workers, jobs.c.id.label("job"), jobs.c.project).outerjoin(jobs, _HOLDS).where(_ALIVE)
    return [
        Worker(**row._mapping, busy=bool(row.job), job_id=row.job if row.project == project else None)
        for row in connection.execute(query.order_by(workers.c.id))
    ]
