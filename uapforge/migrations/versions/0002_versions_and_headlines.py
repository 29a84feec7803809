"""Earlier versions of a name, how each upload was read, and what a headline's rate was scored on."""

import json
import zlib
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("blobs", sa.Column("reading", sa.String(), nullable=False, server_default=""))
    op.add_column("names", sa.Column("version", sa.Integer(), nullable=False, server_default="1"))
    op.create_table(
        "earlier_names",
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["key"], ["blobs.key"], name=op.f("fk_earlier_names_key")),
        sa.PrimaryKeyConstraint("project", "kind", "name", "version", name=op.f("pk_earlier_names")),
    )
    _complete_headlines()


def _complete_headlines() -> None:
    jobs = sa.table("jobs", sa.column("seq"), sa.column("id"), sa.column("headline", sa.JSON()))
    artifacts = sa.table("artifacts", sa.column("job_id"), sa.column("name"), sa.column("data", sa.LargeBinary()))
    results = sa.select(jobs.c.seq, jobs.c.headline, artifacts.c.data).join(
        artifacts, sa.and_(artifacts.c.job_id == jobs.c.id, artifacts.c.name == "result")
    )
    update = jobs.update().where(jobs.c.seq == sa.bindparam("row")).values(headline=sa.bindparam("completed"))
    connection, last = op.get_bind(), -1
    while rows := connection.execute(results.where(jobs.c.seq > last).order_by(jobs.c.seq).limit(200)).all():
        added = (_added(json.loads(zlib.decompress(row.data))) for row in rows)
        connection.execute(
            update, [{"row": r.seq, "completed": r.headline | a} for r, a in zip(rows, added, strict=True)]
        )
        last = rows[-1].seq


def _added(result: dict[str, Any]) -> dict[str, Any]:
    """The number of classes was not kept; there are at least as many as the result mentions."""
    mentioned = [row["label"] for rows in ("by_class", "pushed_toward") for row in result["breakdown"][rows]]
    return {name: result[name] for name in ("images", "scored_on", "targeted_success")} | {
        "classes": max(1, *mentioned) + 1,
        "diagnostics": [diagnostic["code"] for diagnostic in result["diagnostics"]],
    }
