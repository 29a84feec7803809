"""The hash of each stored file, and the outage that a job is waiting out."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("blobs", sa.Column("stored_sha256", sa.String()))
    op.execute("UPDATE blobs SET stored_sha256 = sha256 WHERE kind != 'dataset'")  # which alone is stored packed
    op.add_column("jobs", sa.Column("outage", sa.String()))
    op.add_column("jobs", sa.Column("outage_since", sa.Double()))
