"""Claims jobs, hands them to a warm job process, and writes down what it says.

The lease is renewed here, outside the computing process, where no tensor operation can starve it.
"""

import contextlib
import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any, Self

from uapforge import outages
from uapforge.db import artifacts, assets, queue, workers
from uapforge.db.database import Database
from uapforge.db.queue import Claim
from uapforge.errors import LimitError, OutageError, UapforgeError, printable
from uapforge.schemas.bodies import Failure, Progress
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.service.gate_steps import advance_gates
from uapforge.service.reconciler import Repeater
from uapforge.settings import Settings
from uapforge.worker import new_models
from uapforge.worker.child import JobProcess
from uapforge.worker.messages import Checkpoint, Ending, Failed, Finished, Fitting, Message, Order, Outage, Report

log = logging.getLogger(__name__)
_QUIET_SECONDS = 1.5
"""After this long without a report, as in loading or scoring, the last is repeated with the time so far."""
_TOO_LATE = "finished too late: it was cancelled, or its lease had gone"


class Supervisor:
    def __init__(self, settings: Settings, database: Database, device: str, stopping: Callable[[], bool]) -> None:
        self.settings, self.database, self.device, self.stopping = settings, database, device, stopping
        self.id = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self.child, self._presence = JobProcess(device), Repeater(self.announce, settings.lease_seconds / 6)

    def __enter__(self) -> Self:
        self._presence.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.retire()

    def announce(self) -> None:
        with self.database.writing() as connection:
            workers.announce(connection, self.id, self.device, self.settings.lease_seconds)

    def retire(self) -> None:
        self._presence.stop()
        self._presence.join(5)
        self.child.kill()
        self._write(workers.retire, self.id, patience=0)

    def drain(self) -> None:
        """Run jobs until none can be claimed."""
        while not self.stopping() and (claim := self._write(queue.claim, self.id, self.settings.lease_seconds)):
            log.info("attempt %d started", claim.attempt, extra={"job_id": claim.job_id})
            if self.child.process.poll() is not None:  # it died while idle, through no fault of this job
                self._replace_child()
            try:
                ending = self._supervise(claim)
            except Exception:
                self._replace_child()  # or it would report this job's result as the next one's
                raise
            log.info(ending, extra={"job_id": claim.job_id})
            with contextlib.suppress(UapforgeError):  # a reconciler would take this step too, but a second later
                advance_gates(self.settings, self.database)

    def _supervise(self, claim: Claim) -> str:
        lease = self.settings.lease_seconds
        if order := self._write(_order_for, claim, lease):
            self.child.give(order)
        renewed_at = heard_at = self._began_at = self._reported_at = time.monotonic()
        self._progress = Progress(phase="loading")
        try:
            while not self.stopping():
                held = True
                if self.child.pipe.poll(0.1):
                    message = self.child.pipe.recv()
                    if isinstance(message, Ending):
                        return self._conclude(claim, message)
                    held, heard_at = self._record(claim, message), time.monotonic()
                elif time.monotonic() - heard_at > self.settings.stall_seconds:
                    return self._retry(claim, f"the job did no work for {self.settings.stall_seconds:g} s")
                if held and time.monotonic() - self._reported_at > _QUIET_SECONDS:
                    held = self._record(claim, Report(self._progress, [], None))
                if held and time.monotonic() - renewed_at > min(1, lease / 4):
                    held, renewed_at = bool(self._write(queue.heartbeat, claim, lease)), time.monotonic()
                if not held and not self.stopping():
                    self._replace_child()
                    return "abandoned: it was cancelled, or its lease went to another worker"
        except (EOFError, OSError):
            return self._retry(claim, self.child.cause_of_death())
        self._write(queue.hand_back, claim)
        return "handed back"

    def _record(self, claim: Claim, message: Message) -> bool:
        """Whether the job is still ours."""
        if isinstance(message, Report):
            self._reported_at = time.monotonic()
            self._progress = message.progress.model_copy(
                update={"seconds": round(self._reported_at - self._began_at, 1)}
            )
            return bool(self._write(queue.report, claim, self._progress, message.points, message.delta))
        if isinstance(message, Fitting):
            return bool(self._write(queue.begin_fitting, claim, message.origin))
        if isinstance(message, Checkpoint):
            # A job can do without one, such as one that is too large for the room that the database has left.
            return self._write(queue.checkpoint, claim, message.step, message.state, patience=0) is not False
        return True

    def _conclude(self, claim: Claim, message: Ending) -> str:
        if isinstance(message, HardeningOutcome):
            return self._keep_model(claim, message)
        if isinstance(message, Finished):
            held = self._write(queue.finish, claim, message.result, message.evidence, message.delta, message.origin)
            return "succeeded" if held else _TOO_LATE
        if isinstance(message, Outage):
            self._write(queue.wait_out, claim, message.message, self.settings.outage_seconds)
            return f"set aside: {message.message}"
        if message.may_pass:
            return self._retry(claim, message.failure.message)
        self._write(queue.fail, claim, message.failure)
        if message.failure.kind == UapforgeError.kind:  # unforeseen: say, a heap grown to its limit, which stays so
            self._replace_child()
        return f"failed: {message.failure.message}"

    def _keep_model(self, claim: Claim, outcome: HardeningOutcome) -> str:
        lease, held = self.settings.lease_seconds, True

        def give_up() -> bool:
            return self.stopping() or not held

        with futures.ThreadPoolExecutor(1) as thread:  # a large model may take longer to store than a lease lasts
            storing = thread.submit(new_models.store, self.settings, self.database, claim, outcome, give_up)
            while futures.wait([storing], lease / 4).not_done:
                held = bool(self._write(queue.heartbeat, claim, lease))
        if (error := storing.exception()) and give_up():
            self._write(queue.hand_back, claim)
            return "handed back"
        if isinstance(error, LimitError | OutageError):
            return self._conclude(claim, Failed(Failure(kind=error.kind, message=f"the model was not stored: {error}")))
        if error:
            return self._retry(claim, printable(f"the model could not be stored: {error}"))
        result = outcome.result.model_copy(update={"stored_as": new_models.name_of(claim, outcome.result.hardened)})
        return "succeeded" if self._write(queue.finish_hardening, claim, result, storing.result()) else _TOO_LATE

    def _retry(self, claim: Claim, cause: str) -> str:
        self._replace_child()
        self._write(queue.retry, claim, cause, self.settings.lease_seconds / 6 * claim.attempt**2)
        return f"attempt {claim.attempt} ended: {cause}"

    def _replace_child(self) -> None:
        self.child.kill()
        self.child = JobProcess(self.device)

    def _write[T](self, change: Callable[..., T], *arguments: Any, patience: float = math.inf) -> T | None:
        """None if the database is unavailable for so many seconds, or until the worker is told to stop."""

        def write() -> T:
            with self.database.writing() as connection:
                return change(connection, *arguments)

        with contextlib.suppress(OutageError):
            return outages.patiently(write, patience, self.stopping)
        return None


def _order_for(connection: Any, claim: Claim, lease_seconds: float) -> Order | None:
    """None if the job has been cancelled since its claim, after which its files may go."""
    if not queue.heartbeat(connection, claim, lease_seconds):
        return None
    stored = [pin for pin in claim.inputs if "key" in pin]
    files = {(pin["kind"], pin["name"]): assets.stored_file(connection, pin["key"]) for pin in stored}
    needed = {pin["name"]: pin["job"] for pin in claim.inputs if "job" in pin}
    deltas = {
        name: (artifacts.get(connection, job, "delta"), artifacts.origin(connection, job))
        for name, job in needed.items()
    }
    return Order(claim.job_id, claim.spec, files, deltas, artifacts.checkpoint(connection, claim.job_id))
