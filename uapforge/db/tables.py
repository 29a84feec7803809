"""The schema. Times are seconds since the epoch, on the database's clock."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

metadata = MetaData(naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(table_name)s_%(column_0_name)s"})
_Json = JSON(none_as_null=True)


def _job_id() -> Column[str]:
    return Column("job_id", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


projects = Table(
    "projects",
    metadata,
    Column("name", String, primary_key=True),
    Column("served_at", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("project", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("role", String, nullable=False),
    Column("sha256", String, nullable=False),
    Index("tokens_by_hash", "sha256", unique=True),
)

# An upload's content. Projects share none, so a hash tells one nothing about another.
blobs = Table(
    "blobs",
    metadata,
    Column("key", String, primary_key=True),
    Column("project", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("sha256", String, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("summary", _Json, nullable=False),
    Column("reading", String, nullable=False, server_default=""),  # the reader's version, and the user's choices
    Column("stored_sha256", String),  # of the file in the store, as `size` is; null for a dataset from before 0003
    Column("ready", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("blobs_by_hash", "project", "kind", "sha256"),
)

names = Table(
    "names",
    metadata,
    Column("project", String, primary_key=True),
    Column("kind", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("key", String, ForeignKey("blobs.key"), nullable=False),
    Column("created_at", Double, nullable=False),
    Column("version", Integer, nullable=False, server_default="1"),
)

# What a name meant before it was given to other content.
earlier_names = Table(
    "earlier_names",
    metadata,
    Column("project", String, primary_key=True),
    Column("kind", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("key", String, ForeignKey("blobs.key"), nullable=False),
    Column("created_at", Double, nullable=False),
)

sweeps = Table(
    "sweeps",
    metadata,
    Column("id", String, primary_key=True),
    Column("project", String, nullable=False),
    Column("request", _Json, nullable=False),
    Column("idempotency_key", String),
    Column("created_at", Double, nullable=False),
    Index("sweeps_by_key", "project", "idempotency_key", unique=True),
)

gates = Table(
    "gates",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("project", String, nullable=False),
    Column("status", String, nullable=False),
    Column("model", String, nullable=False),
    Column("weights", String, nullable=False),  # the hash of its upload, or its name on a hub
    Column("request", _Json, nullable=False),
    Column("inputs", _Json, nullable=False),
    Column("earlier", _Json, nullable=False),  # the baseline's runs, until it ends
    Column("idempotency_key", String),
    Column("finding", String),
    Column("decision", _Json),
    Column("error", _Json),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Index("gates_by_key", "project", "idempotency_key", unique=True),
    Index("gates_by_project", "project", "seq"),
    Index("gates_by_weights", "project", "weights", "seq"),
    Index("gates_by_status", "status"),
)

# The blobs and jobs that a gate needs. The rows go when it ends.
gate_pins = Table(
    "gate_pins",
    metadata,
    Column("gate_id", String, ForeignKey("gates.id", ondelete="CASCADE"), primary_key=True),
    Column("needs", String, primary_key=True),
    Index("gate_pins_by_need", "needs"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("project", String, nullable=False),
    Column("status", String, nullable=False),
    Column("spec", _Json, nullable=False),
    Column("inputs", _Json, nullable=False),
    Column("turn", Integer, nullable=False),  # lower goes first
    Column("sweep_id", String),
    Column("gate_id", String),
    Column("cell", _Json),  # its values in a sweep, or its name in a gate
    Column("idempotency_key", String),
    Column("attempt", Integer, nullable=False, default=0),
    Column("claims", Integer, nullable=False, default=0),  # fences off every earlier holder of the job
    Column("worker", String),
    Column("held_until", Double, nullable=False, default=0),  # the lease, or the wait before a retry
    Column("outage", String),  # what its last try found unavailable
    Column("outage_since", Double),
    Column("last_event", Integer, nullable=False, default=0),
    Column("progress", _Json),
    Column("headline", _Json),
    Column("error", _Json),
    Column("resumed_from_step", Integer),
    Column("checkpoint_step", Integer),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Index("jobs_in_turn", "status", "project", "turn", "seq"),
    Index("jobs_by_project", "project", "seq"),
    Index("jobs_by_status", "project", "status", "seq"),
    Index("jobs_by_sweep", "sweep_id"),
    Index("jobs_by_gate", "gate_id"),
    Index("jobs_by_end", "finished_at"),
    Index("jobs_by_key", "project", "idempotency_key", unique=True),
)

# What a job can be found by: its tags, model, dataset and prior.
labels = Table(
    "labels",
    metadata,
    _job_id(),
    Column("label", String, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("project", String, nullable=False),
    Index("labels_in_order", "project", "label", "seq"),
)

# The blobs and other jobs that a job needs. The rows go when it ends.
pins = Table("pins", metadata, _job_id(), Column("needs", String, primary_key=True), Index("pins_by_need", "needs"))

measurements = Table(
    "measurements",
    metadata,
    _job_id(),
    Column("weights", String, primary_key=True),
    Column("project", String, nullable=False),
    Column("series", String, nullable=False),
    Column("at_least", Double, nullable=False),
    Column("thorough", Integer, nullable=False),  # 0 or 1, as Postgres has no max() of booleans
    Column("data", _Json, nullable=False),
    Index("measurements_by_weights", "project", "weights", "series", "at_least"),
)

events = Table(
    "events",
    metadata,
    _job_id(),
    Column("seq", Integer, primary_key=True),
    Column("name", String, nullable=False),
    Column("data", String, nullable=False),
)

# `delta`, `origin`, `result`, `evidence` and the parts of `checkpoint`, compressed with zlib.
artifacts = Table(
    "artifacts",
    metadata,
    _job_id(),
    Column("name", String, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("id", String, primary_key=True),
    Column("device", String, nullable=False),
    Column("alive_until", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
)
