"""Accepting jobs, sweeps and gates: limits, idempotency, and pinning what each name means now."""

import difflib
import re
import uuid
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy import Connection, Row

from uapforge.db import assets, ids, measurements, projects, queue, tables
from uapforge.db.database import Now
from uapforge.db.jobs import run_of
from uapforge.db.tables import gate_pins, gates, jobs, labels, pins
from uapforge.errors import ConflictError, InputError, QueueFullError, sample_of
from uapforge.pipelines import sweeps
from uapforge.pipelines.checks import Run
from uapforge.pipelines.decision import GateSpec, without_pictures
from uapforge.schemas.bodies import Event
from uapforge.schemas.fields import AssetKind, is_hub_name
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

RUNS = TypeAdapter(list[Run])


def new_id() -> str:
    return str(uuid.uuid4())


def submit_job(connection: Connection, settings: Settings, project: str, spec: JobSpec, key: str | None) -> str:
    projects.lock(connection, project)
    if earlier := _repeat(connection, jobs.c.spec, project, key, spec.model_dump(mode="json")):
        return earlier
    _check_room(connection, settings, project, 1)
    if spec.harden:  # the copy is about as large as the original
        original = assets.find(connection, project, "model", spec.model)
        assets.check_room(connection, project, original.size if original else 1, settings.max_project_bytes)
    job_id = new_id()
    _insert(connection, project, job_id, spec, _inputs(connection, settings, project, spec), idempotency_key=key)
    return job_id


def submit_sweep(
    connection: Connection, settings: Settings, project: str, sweep: sweeps.SweepSpec, key: str | None
) -> str:
    members = sweeps.expand(sweep, new_id)
    projects.lock(connection, project)
    request = sweep.model_dump(mode="json")
    if earlier := _repeat(connection, tables.sweeps.c.request, project, key, request):
        return earlier
    _check_room(connection, settings, project, len(members))
    sweep_id = new_id()
    row = {"id": sweep_id, "project": project, "request": request, "idempotency_key": key}
    connection.execute(tables.sweeps.insert().values(created_at=Now(), **row))
    for job_id, cell, spec in members:
        _insert(
            connection,
            project,
            job_id,
            spec,
            _inputs(connection, settings, project, spec),
            sweep_id=sweep_id,
            cell=cell,
        )
    return sweep_id


def submit_gate(connection: Connection, settings: Settings, project: str, gate: GateSpec, key: str | None) -> str:
    """Its jobs are added one by one, each on the content that is pinned here."""
    projects.lock(connection, project)
    request = gate.model_dump(mode="json", exclude={"baseline_runs"})
    inputs = _inputs_of_gate(connection, settings, project, gate)
    if repeated := _repeat(connection, gates.c.request, project, key, request):
        pinned = connection.scalar(sa.select(gates.c.inputs).where(gates.c.id == repeated)) or []
        if [*map(measurements.weights_of, pinned)] != [*map(measurements.weights_of, inputs)]:
            raise ConflictError("this Idempotency-Key was used when a name meant other content; send a new one")
        return repeated
    _check_room(connection, settings, project, 1)
    earlier = [run_of(connection, project, ids.in_full(connection, project, "job", job)) for job in gate.baseline_jobs]
    earlier += [without_pictures(Run(run.result, run.evidence)) for run in gate.baseline_runs]
    row = {"id": (gate_id := new_id()), "project": project, "request": request, "idempotency_key": key}
    about = {"model": gate.model, "weights": measurements.weights_of(inputs[0]), "inputs": inputs}
    runs = RUNS.dump_python(earlier, mode="json")
    connection.execute(gates.insert().values(status="running", earlier=runs, created_at=Now(), **row, **about))
    for need in {pin["key"] for pin in inputs if "key" in pin}:
        connection.execute(gate_pins.insert().values(gate_id=gate_id, needs=need))
    return gate_id


def _inputs_of_gate(connection: Connection, settings: Settings, project: str, gate: GateSpec) -> list[dict[str, Any]]:
    """The model's comes first."""
    spec = gate.policy.for_each_threat()[0].specs(gate.model)[0]  # threats name no other files
    _check_budget(settings, spec)
    (model, *others), baseline = spec.references(), gate.baseline
    references = [model, *((f"policy.spec.{field}", kind, name) for field, kind, name in others)]
    references += [("baseline", "model", baseline)] if baseline else []
    return [_pin(connection, settings, project, *reference) for reference in references]


def add_to_gate(connection: Connection, settings: Settings, gate: Row[Any], name: str, spec: JobSpec) -> None:
    _check_budget(settings, spec)
    pinned = {(pin["kind"], pin["name"]): pin for pin in gate.inputs}
    inputs = [pinned[kind, reference] for _, kind, reference in spec.references()]
    _insert(connection, gate.project, job_id := new_id(), spec, inputs, gate_id=gate.id, cell={"name": name})
    connection.execute(gate_pins.insert().values(gate_id=gate.id, needs=job_id))


def _repeat(
    connection: Connection, column: sa.ColumnClause[Any], project: str, key: str | None, body: dict[str, Any]
) -> str | None:
    """The id of an earlier request with this idempotency key."""
    assert column.table is not None
    table = column.table.c
    same = sa.select(table.id, column).where(table.project == project, table.idempotency_key == key)
    row = connection.execute(same).first() if key else None
    if row and _without_nulls(row[1]) != _without_nulls(body):  # it may be from before a field was added
        raise ConflictError("this Idempotency-Key was used for a different request; send a new one")
    return row and row.id


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}


def _check_room(connection: Connection, settings: Settings, project: str, more: int) -> None:
    queued = connection.scalar(sa.select(sa.func.count()).where(jobs.c.status == "queued", jobs.c.project == project))
    if (queued or 0) + more > settings.max_queued_jobs:
        raise QueueFullError(
            f"the project may queue {settings.max_queued_jobs:,} jobs and has {queued:,}; wait, or cancel some"
        )


def _check_budget(settings: Settings, spec: JobSpec) -> None:
    limits = {"gradients": settings.max_gradients, "queries": settings.max_gradients, "seconds": settings.max_seconds}
    for field, most in limits.items():
        if (getattr(spec.budget, field) or 0) > most:
            raise InputError(f"this server allows a job {most:,.0f} {field} at most", f"budget.{field}")


def _inputs(connection: Connection, settings: Settings, project: str, spec: JobSpec) -> list[dict[str, Any]]:
    """The model's comes first."""
    _check_budget(settings, spec)
    return [_pin(connection, settings, project, *reference) for reference in spec.references()]


def _insert(
    connection: Connection, project: str, job_id: str, spec: JobSpec, inputs: list[dict[str, Any]], **more: Any
) -> None:
    turn = -2 * spec.priority + ("sweep_id" in more)  # at one priority, single jobs pass a sweep's
    row = {
        "id": job_id,
        "project": project,
        "spec": spec.model_dump(mode="json"),
        "inputs": inputs,
        "turn": turn,
    }
    insert = jobs.insert().values(status="queued", last_event=1, created_at=Now(), **row, **more)
    seq = connection.scalar(insert.returning(jobs.c.seq))
    queue.log_event(connection, job_id, 1, Event(status="queued"))
    found_by = {f"model:{spec.model}", f"dataset:{spec.dataset}", f"prior:{spec.prior.type}"}
    found_by |= {f"tag:{tag}" for tag in spec.tag_list()}
    connection.execute(
        labels.insert(),
        [{"job_id": job_id, "label": label, "seq": seq, "project": project} for label in found_by],
    )
    if needed := {need for pin in inputs if (need := pin.get("key") or pin.get("job"))}:
        connection.execute(pins.insert(), [{"job_id": job_id, "needs": need} for need in needed])


def _pin(
    connection: Connection, settings: Settings, project: str, field: str, kind: AssetKind, name: str
) -> dict[str, Any]:
    pin: dict[str, Any] = {"kind": kind, "name": name}
    if kind == "model" and is_hub_name(name):
        if not settings.hub_downloads:
            raise InputError("this server downloads no models; upload it with `uapforge models add`", field)
        return pin
    if row := assets.find(connection, project, kind, name):
        return pin | {"key": row.key, "sha256": row.sha256, "version": row.version}
    if kind == "perturbation":
        named = jobs.c.id == ids.in_full(connection, project, "job", name)
        if job := connection.scalar(sa.select(jobs.c.id).where(named, jobs.c.project == project)):
            return pin | {"job": job}
    names = [asset.name for asset in assets.list_all(connection, project, kind)]
    known = sample_of(dict.fromkeys(difflib.get_close_matches(name, names) + names)) or "none"  # a typo's first
    hint = " A server takes names, not paths or URLs." if re.search(r"[/\\]", name) else ""
    hint += " A split and its like are chosen when a dataset is added." if "#" in name else ""
    raise InputError(
        f"there is no {kind} named {name!r} (known: {known}); add it with `uapforge {kind}s add`.{hint}",
        field,
    )
