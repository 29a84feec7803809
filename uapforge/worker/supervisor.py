"""Claims jobs, hands them to a warm job process, and writes down what it says.

The lease is renewed here, outside the computing process, where no tensor operation can starve it.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from multiprocessing.connection import Connection
from typing import Any

from uapforge.db import artifacts, queue, workers
from uapforge.db.database import Database, patiently
from uapforge.db.queue import Claim
from uapforge.errors import LimitError, UapforgeError, printable
from uapforge.schemas.bodies import Failure
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.settings import Settings
from uapforge.worker import new_models
from uapforge.worker.messages import Checkpoint, Ending, Failed, Finished, Fitting, Message, Order, Report

log = logging.getLogger(__name__)
_TOO_LATE = "finished too late: it was cancelled, or its lease had gone"


class JobProcess:
    def __init__(self, device: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "uapforge.worker.job_process",
                str(theirs.fileno()),
                device,
            ]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        self.pipe = Connection(ours.detach())

    def give(self, order: Order) -> None:
        """From a thread: a large checkpoint fills the pipe until a new process has imported torch."""

        def send() -> None:
            with contextlib.suppress(OSError):  # its death shows when the pipe is read
                self.pipe.send(order)

        threading.Thread(target=send, daemon=True).start()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code >= 0:
            return f"the job's process exited with status {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"the job's process was killed by {signal.Signals(-code).name}{hint}"


class Supervisor:
    def __init__(self, settings: Settings, database: Database, device: str, stopping: Callable[[], bool]) -> None:
        self.settings, self.database, self.device, self.stopping = settings, database, device, stopping
        self.id = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self.child = JobProcess(device)

    def announce(self) -> None:
        with self.database.writing() as connection:
            if not self.stopping():
                workers.announce(connection, self.id, self.device, self.settings.lease_seconds)

    def retire(self) -> None:
        self.child.kill()
        self._write(workers.retire, self.id)

    def drain(self) -> None:
        """Run jobs until none can be claimed."""
        while not self.stopping() and (claim := self._write(queue.claim, self.id, self.settings.lease_seconds)):
            log.info("attempt %d started", claim.attempt, extra={"job_id": claim.job_id})
            if self.child.process.poll() is not None:  # it died while idle, through no fault of this job
                self._replace_child()
            try:
                ending = self._supervise(claim)
            except SystemExit:  # a signal to the whole process group
                self._write(queue.hand_back, claim)
                raise
            except Exception:
                self._replace_child()  # or it would report this job's result as the next one's
                raise
            log.info(ending, extra={"job_id": claim.job_id})

    def _supervise(self, claim: Claim) -> str:
        lease = self.settings.lease_seconds
        if order := self._write(_order_for, claim):
            self.child.give(order)
        renewed_at = heard_at = time.monotonic()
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
            return bool(self._write(queue.report, claim, message.progress, message.points, message.delta))
        if isinstance(message, Fitting):
            return bool(self._write(queue.begin_fitting, claim, message.origin))
        if isinstance(message, Checkpoint):
            return bool(self._write(queue.checkpoint, claim, message.step, message.state))
        return True

    def _conclude(self, claim: Claim, message: Ending) -> str:
        if isinstance(message, HardeningOutcome):
            return self._keep_model(claim, message)
        if isinstance(message, Finished):
            held = self._write(queue.finish, claim, message.result, message.evidence, message.delta, message.origin)
            return "succeeded" if held else _TOO_LATE
        if message.may_pass:
            return self._retry(claim, message.failure.message)
        self._write(queue.fail, claim, message.failure)
        if message.failure.kind == UapforgeError.kind:  # unforeseen: say, a heap grown to its limit, which stays so
            self._replace_child()
        return f"failed: {message.failure.message}"

    def _keep_model(self, claim: Claim, outcome: HardeningOutcome) -> str:
        lease = self.settings.lease_seconds
        with futures.ThreadPoolExecutor(1) as thread:  # a large model may take longer to store than a lease lasts
            storing = thread.submit(new_models.store, self.settings, self.database, claim, outcome)
            while futures.wait([storing], lease / 4).not_done:
                self._write(queue.heartbeat, claim, lease)
        if isinstance(error := storing.exception(), LimitError):
            return self._conclude(claim, Failed(Failure(kind=error.kind, message=str(error))))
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

    def _write[T](self, change: Callable[..., T], *arguments: Any) -> T | None:
        """None if the worker is told to stop while the database is unavailable."""

        def write() -> T:
            with self.database.writing() as connection:
                return change(connection, *arguments)

        return patiently(write, self.stopping)


def _order_for(connection: Any, claim: Claim) -> Order:
    keys = {(pin["kind"], pin["name"]): pin["key"] for pin in claim.inputs if "key" in pin}
    needed = [pin["job"] for pin in claim.inputs if "job" in pin]
    deltas = {job: (artifacts.get(connection, job, "delta"), artifacts.origin(connection, job)) for job in needed}
    return Order(claim.job_id, claim.spec, keys, deltas, artifacts.get(connection, claim.job_id, "checkpoint"))
