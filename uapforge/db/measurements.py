"""What each job's result says of its model, kept so that a history reads no result."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from uapforge.db.tables import measurements
from uapforge.pipelines.history import Measurement, measurement_of
from uapforge.schemas.results import Result


def weights_of(pin: dict[str, Any]) -> str:
    """What a model is known by, under any name: the hash of its upload, or its name on a hub."""
    return str(pin.get("sha256", pin["name"]))


def add(connection: Connection, project: str, job_id: str, weights: str, result: Result) -> None:
    if found := measurement_of(job_id, result):
        series, measured = found
        ranked = {"series": series, "at_least": measured.ci95[0], "thorough": int(measured.thorough)}
        about = {"job_id": job_id, "project": project, "weights": weights}
        connection.execute(measurements.insert(), about | ranked | {"data": measured.model_dump()})


def strongest(connection: Connection, project: str, weights: Collection[str]) -> dict[str, dict[str, Measurement]]:
    """By weights and series. The interval's lower end ranks them, so that a lucky small sample does not win."""
    own = measurements.c
    alike = (own.weights, own.series)
    ranked = (
        sa.select(
            own.job_id,
            own.weights,
            sa.func.max(own.thorough).over(partition_by=alike).label("any_thorough"),
            sa.func.row_number().over(partition_by=alike, order_by=(own.at_least.desc(), own.job_id)).label("place"),
        )
        .where(own.project == project, own.weights.in_(weights))
        .subquery()
    )
    same = sa.and_(own.job_id == ranked.c.job_id, own.weights == ranked.c.weights, ranked.c.place == 1)
    found: dict[str, dict[str, Measurement]] = defaultdict(dict)
    for row in connection.execute(sa.select(measurements, ranked.c.any_thorough).join(ranked, same)):
        found[row.weights][row.series] = Measurement(**row.data | {"thorough": bool(row.any_thorough)})
    return found


def hub_names(connection: Connection, project: str) -> list[str]:
    known = connection.scalars(sa.select(measurements.c.weights).where(measurements.c.project == project).distinct())
    return [weights for weights in known if "/" in weights]
