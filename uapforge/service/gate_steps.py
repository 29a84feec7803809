"""Moves gates on. A gate keeps no state but its jobs: it is replayed over them, up to the first attack that it lacks.

So any process can take the next step, and none that dies can lose one.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from uapforge.db import gates, jobs, projects, submissions
from uapforge.db.database import Database
from uapforge.errors import InputError, NotFoundError, SetupError, UapforgeError, error_of_kind, printable
from uapforge.pipelines.checks import Run
from uapforge.pipelines.decision import Decision, GateSpec
from uapforge.pipelines.gating import run_gate
from uapforge.schemas.bodies import Failure, Pin
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

log = logging.getLogger(__name__)


@dataclass
class _Lacking(Exception):
    spec: JobSpec
    name: str


def advance_gates(settings: Settings, database: Database) -> bool:
    """Whether any was waiting."""
    with database.reading() as connection:
        waiting = gates.waiting(connection)
    for project, gate_id in waiting:
        with contextlib.suppress(NotFoundError):  # it has been cancelled and deleted meanwhile
            _advance(settings, database, project, gate_id)
    return bool(waiting)


def _advance(settings: Settings, database: Database, project: str, gate_id: str) -> None:
    with database.reading() as connection:  # apart from the write, which would hold the project's lock meanwhile
        gate, members = gates.row_of(connection, project, gate_id), gates.job_rows(connection, gate_id)
        if not all(job.finished_at for job in members):
            return
        step = _replay(connection, gate, members)
    with database.writing() as connection:
        projects.lock(connection, project)
        status, count = gates.row_of(connection, project, gate_id).status, len(gates.job_rows(connection, gate_id))
        if (status, count) != ("running", len(members)):  # another process has taken this step
            return
        if isinstance(step, Decision):
            gates.decide(connection, gate_id, step)
        elif isinstance(step, Failure):
            gates.fail(connection, gate_id, step)
        else:
            try:
                submissions.add_to_gate(connection, settings, gate, step.name, step.spec)
            except InputError as error:
                gates.fail(connection, gate_id, Failure(kind=error.kind, message=str(error)))


def _replay(connection: Connection, gate: Row[Any], members: Sequence[Row[Any]]) -> Decision | Failure | _Lacking:
    ended = {job.cell["name"]: job for job in members}
    runs = {
        name: jobs.run_of(connection, gate.project, job.id) for name, job in ended.items() if job.status == "succeeded"
    }

    def attack(spec: JobSpec, name: str) -> Run:
        if name in runs:
            return runs[name]
        if not (job := ended.get(name)):
            raise _Lacking(spec, name)
        raise error_of_kind(**job.error) if job.error else SetupError(f"job {job.id} was cancelled, and has no result")

    try:
        request, earlier = GateSpec.model_validate(gate.request), submissions.RUNS.validate_python(gate.earlier)
        return run_gate(request, earlier, attack, [Pin(**pin) for pin in gate.inputs])
    except _Lacking as lacking:
        return lacking
    except UapforgeError as error:
        return Failure(kind=error.kind, message=printable(str(error)))
    except Exception as error:  # such as from runs that were given; it must not hold up every other gate
        log.exception("gate %s could not be judged", gate.id)
        return Failure(kind=UapforgeError.kind, message=printable(f"the runs could not be judged: {error!r}"))
