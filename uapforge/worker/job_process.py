"""The warm process that runs one job after another. It never touches the database."""

import gc
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from uapforge import machine, outages
from uapforge.core.callbacks import ProgressCallbacks
from uapforge.core.hardening.job import run_hardening
from uapforge.core.inputs import Inputs
from uapforge.core.job import run_job
from uapforge.core.runtime.batching import is_out_of_memory
from uapforge.core.runtime.devices import choose_device
from uapforge.errors import DiskError, InputError, OutageError, UapforgeError, parsed, printable
from uapforge.files import archives, perturbations
from uapforge.files.perturbations import Delta
from uapforge.schemas.bodies import Failure, Progress
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.schemas.results import CurvePoint, Origin
from uapforge.schemas.spec import JobSpec
from uapforge.service import logs
from uapforge.service.file_store import FileStore
from uapforge.settings import Settings
from uapforge.worker.messages import (
    Alive,
    Checkpoint,
    Ending,
    Failed,
    Finished,
    Fitting,
    Message,
    Order,
    Outage,
    Report,
)

log = logging.getLogger("uapforge.job")
_REPORT_SECONDS = 0.5
_CHECKPOINT_BYTES_A_SECOND = 2**21
_MOST_CHECKPOINT_BYTES = 900_000_000
"""A larger one would keep the database busy for too long. Only the weights of a very large model reach it."""


class _Reporter(ProgressCallbacks):
    """Points are gathered and sent twice a second, and always before a checkpoint, a new phase or the outcome."""

    def __init__(self, send: Callable[[Message], None], checkpoint_seconds: float) -> None:
        super().__init__()
        self.send, self.checkpoint_seconds = send, checkpoint_seconds
        self.points: list[CurvePoint] = []
        self.delta: Callable[[], Delta] | None = None
        self.reported_at, self.sent_at, self.save_at = -np.inf, 0.0, time.monotonic() + checkpoint_seconds
        self.reported_phase = ""

    def show(self, progress: Progress, point: CurvePoint | None, delta: Callable[[], Delta] | None) -> None:
        self.points += [point] if point else []
        self.delta = delta or self.delta
        begins, self.reported_phase = progress.phase != self.reported_phase, progress.phase
        if begins or time.monotonic() - self.reported_at >= _REPORT_SECONDS:
            self.flush()
            self.reported_at = -np.inf if begins else time.monotonic()

    def fitting(self, origin: Origin) -> None:
        self.send(Fitting(origin))
        super().fitting(origin)

    def alive(self) -> None:
        if time.monotonic() - self.sent_at >= _REPORT_SECONDS:
            self.send(Alive())
            self.sent_at = time.monotonic()

    def resumable(self, step: int, checkpoint: Callable[[], bytes]) -> None:
        if time.monotonic() >= self.save_at:
            self.flush()
            if len(state := checkpoint()) <= _MOST_CHECKPOINT_BYTES:
                self.send(Checkpoint(step, state))
            self.save_at = time.monotonic() + max(self.checkpoint_seconds, len(state) // _CHECKPOINT_BYTES_A_SECOND)

    def flush(self) -> None:
        self.send(Report(self.progress, self.points, self.delta and perturbations.encode(self.delta())))
        self.points, self.delta = [], None


def _load(order: Order, spec: JobSpec, file_store: FileStore) -> Inputs:
    """A copy from S3 lies in the cache, where it may be harmed as it is read. Whatever came of that is dropped."""
    stamps: dict[Path, str] = {}

    def locate(kind: str, name: str) -> Path | None:
        if not (file := order.files.get((kind, name))):
            return None
        path = file_store.local_path(file, f"the {kind} {name!r}")
        stamps[path] = archives.stamp_of(path)
        return path

    def undisturbed() -> bool:
        return all(path.exists() and archives.stamp_of(path) == stamp for path, stamp in stamps.items())

    for _ in range(2):
        stamps.clear()
        try:
            inputs = _with_deltas(order).load_missing(spec.references(), locate, file_store.cache)
        except Exception:
            if undisturbed():
                raise
        else:
            if undisturbed():
                return inputs
    raise DiskError(
        f"files went from the cache as they were read; the disk of {file_store.cache.root} may be too small"
    )


def _with_deltas(order: Order) -> Inputs:
    inputs = Inputs()
    for job_id, (data, origin) in order.deltas.items():
        if data is None:
            raise InputError(
                f"job {job_id} left no δ: it hardened a model, failed, or was cancelled before its first step"
            )
        inputs.add_perturbation(job_id, perturbations.decode(data), origin)
    return inputs


def _run(order: Order, file_store: FileStore, device: torch.device, reporter: _Reporter) -> Ending:
    try:
        spec = parsed(JobSpec, order.spec)
        run = run_hardening if spec.harden else run_job
        outcome = run(
            spec, lambda: _load(order, spec, file_store), file_store.cache, device, reporter, order.checkpoint
        )
        reporter.flush()
        if isinstance(outcome, HardeningOutcome):
            return outcome
        return Finished(outcome.result, outcome.evidence, perturbations.encode(outcome.delta), outcome.origin)
    except OutageError as error:
        log.warning(outages.with_cause(error), extra={"job_id": order.job_id})
        return Outage(str(error))
    except UapforgeError as error:
        return Failed(Failure(kind=error.kind, message=printable(str(error))), may_pass=isinstance(error, DiskError))
    except Exception as error:
        log.exception("the job raised an error", extra={"job_id": order.job_id})
        cause = "the job needs more memory than this worker has: " if is_out_of_memory(error) else ""
        failure = Failure(kind=UapforgeError.kind, message=printable(f"{cause}{type(error).__name__}: {error}"))
        return Failed(failure, may_pass=isinstance(error, OSError | torch.AcceleratorError))


def _receive(pipe: Connection, orders: "queue.SimpleQueue[Order]") -> None:
    try:
        while True:
            orders.put(pipe.recv())
    finally:
        os._exit(0)  # the supervisor is gone, and nothing computed here could be saved


def main(descriptor: int, device_name: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the supervisor decides when this process ends
        signal.signal(number, signal.SIG_IGN)
    logs.configure()
    pipe, orders = Connection(descriptor), queue.SimpleQueue[Order]()
    threading.Thread(target=_receive, args=(pipe, orders), daemon=True).start()
    settings = Settings()
    try:
        file_store, device = FileStore(settings), choose_device(device_name)
    except UapforgeError as error:
        pipe.send(Failed(Failure(kind=error.kind, message=printable(str(error))), may_pass=True))
        return
    if device.type == "cpu":
        machine.limit_memory(settings.job_memory_bytes)
    pipe.send(Alive())
    gc.freeze()  # or each full collection would go over all that torch has imported
    while True:
        order = orders.get()
        pipe.send(_run(order, file_store, device, _Reporter(pipe.send, settings.checkpoint_seconds)))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
