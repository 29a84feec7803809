"""Gates, and what each job's result says of its model, which older jobs gain too."""

import contextlib
import json
import zlib

import sqlalchemy as sa
from alembic import op

from uapforge.pipelines.history import measurement_of
from uapforge.schemas.results import Result

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "gates",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *(sa.Column(name, sa.String(), nullable=False) for name in ("id", "project", "status", "model", "weights")),
        *(sa.Column(name, sa.JSON(), nullable=False) for name in ("request", "inputs", "earlier")),
        *(sa.Column(name, sa.String()) for name in ("idempotency_key", "finding")),
        *(sa.Column(name, sa.JSON()) for name in ("decision", "error")),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.PrimaryKeyConstraint("seq", name=op.f("pk_gates")),
        sa.UniqueConstraint("id"),
    )
    op.create_index("gates_by_key", "gates", ["project", "idempotency_key"], unique=True)
    op.create_index("gates_by_project", "gates", ["project", "seq"])
    op.create_index("gates_by_weights", "gates", ["project", "weights", "seq"])
    op.create_index("gates_by_status", "gates", ["status"])
    op.create_table(
        "gate_pins",
        sa.Column("gate_id", sa.String(), nullable=False),
        sa.Column("needs", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["gate_id"], ["gates.id"], name=op.f("fk_gate_pins_gate_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("gate_id", "needs", name=op.f("pk_gate_pins")),
    )
    op.create_index("gate_pins_by_need", "gate_pins", ["needs"])
    op.add_column("jobs", sa.Column("gate_id", sa.String()))
    op.create_index("jobs_by_gate", "jobs", ["gate_id"])
    measurements = op.create_table(
        "measurements",
        *(sa.Column(name, sa.String(), nullable=False) for name in ("job_id", "weights", "project", "series")),
        sa.Column("at_least", sa.Double(), nullable=False),
        sa.Column("thorough", sa.Integer(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_measurements_job_id"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job_id", "weights", name=op.f("pk_measurements")),
    )
    op.create_index("measurements_by_weights", "measurements", ["project", "weights", "series", "at_least"])
    _measure_older_jobs(measurements)


def _measure_older_jobs(measurements: sa.Table) -> None:
    jobs = sa.table("jobs", *map(sa.column, ("seq", "id", "project")), sa.column("inputs", sa.JSON()))
    artifacts = sa.table("artifacts", sa.column("job_id"), sa.column("name"), sa.column("data", sa.LargeBinary()))
    results = sa.select(jobs, artifacts.c.data).join(
        artifacts, sa.and_(artifacts.c.job_id == jobs.c.id, artifacts.c.name == "result")
    )
    connection, last = op.get_bind(), -1
    while rows := connection.execute(results.where(jobs.c.seq > last).order_by(jobs.c.seq).limit(200)).all():
        for row in rows:
            stored, model = json.loads(zlib.decompress(row.data)), row.inputs[0]
            with contextlib.suppress(ValueError):  # a spec that today's rules refuse stays out of the history
                if found := measurement_of(row.id, Result.model_validate(stored.get("before", stored))):
                    series, measured = found
                    about = {"job_id": row.id, "project": row.project, "weights": model.get("sha256", model["name"])}
                    ranked = {"series": series, "at_least": measured.ci95[0], "thorough": int(measured.thorough)}
                    connection.execute(measurements.insert(), about | ranked | {"data": measured.model_dump()})
        last = rows[-1].seq
