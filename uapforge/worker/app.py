"""The Celery worker: a thread for each device, which supervises that device's job process. Nothing is forked."""

import contextlib
import logging
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from celery import signals

from uapforge import outages
from uapforge.db import workers
from uapforge.db.database import Database
from uapforge.errors import InputError, UapforgeError
from uapforge.service import logs
from uapforge.service.broker import WAKE_UP, Broker
from uapforge.service.reconciler import Reconciler
from uapforge.settings import Settings
from uapforge.worker.supervisor import Supervisor

log = logging.getLogger(__name__)


def devices(setting: str) -> list[str]:
    """`auto` is every visible GPU, or else the CPU. Asks the driver, as this process has no torch."""
    if setting != "auto":
        return [name.strip() for name in setting.split(",")]
    if not shutil.which("nvidia-smi"):
        return ["cpu"]
    count = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("UUID: GPU-")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(entry not in ("", "-1") for entry in visible.split(",")))
    return [f"cuda:{number}" for number in range(count)] or ["cpu"]


def check_worker(settings: Settings) -> None:
    """For a container's health check."""
    with Database(settings).reading() as connection:
        alive = workers.list_alive(connection, project="")
    if not any(worker.id.startswith(f"{socket.gethostname()}-") for worker in alive):
        raise UapforgeError("no worker on this host has been heard from within its lease")


def run_worker(settings: Settings) -> None:
    logs.configure()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until Celery takes the signal over
    database, broker, stopping = Database(settings), Broker(settings), threading.Event()
    reconciler = Reconciler(settings, database, broker)
    reconciler.file_store.check()
    database.open(settings.outage_seconds)
    with contextlib.ExitStack() as ending:
        supervisors = _working(
            settings.device,
            lambda device: ending.enter_context(Supervisor(settings, database, device, stopping.is_set)),
        )
        for chore in reconciler.threads:
            if chore is not reconciler.waking:
                chore.start()
        # Celery imports its parts on first use, and two threads that do so at once can deadlock.
        signals.worker_ready.connect(lambda **_: reconciler.waking.start(), weak=False)
        _consume(broker, supervisors, stopping)


def _working(setting: str, start: Callable[[str], Supervisor]) -> list[Supervisor]:
    """A device that the operator has named must work. With `auto` the others will do, or else the CPU."""
    supervisors = []
    for each in [start(device) for device in devices(setting)]:
        if not (fault := each.child.fault_at_start()):
            log.info("worker %s is ready on %s", each.id, each.device)
            supervisors.append(each)
        elif setting == "auto" and each.device != "cpu":
            log.error("nvidia-smi lists a GPU, but %s. Jobs run without it", fault)
            each.retire()
        else:
            raise InputError(f"this worker cannot run jobs: {fault}")
    return supervisors or _working("cpu", start)


def _consume(broker: Broker, supervisors: list[Supervisor], stopping: threading.Event) -> None:
    """Hands each wake-up to an idle supervisor, until the worker is told to stop."""
    idle, threads = queue.SimpleQueue[Supervisor](), ThreadPoolExecutor(len(supervisors))
    for each in supervisors:
        idle.put(each)

    def drain(supervisor: Supervisor) -> None:
        try:
            supervisor.drain()
        except Exception:
            log.exception("the supervisor raised an error")
        finally:
            idle.put(supervisor)

    def look_for_work() -> None:
        threads.submit(drain, idle.get())
        idle.put(idle.get())  # while every device is busy, wake-ups are left to other workers

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
    broker.app.task(name=WAKE_UP)(look_for_work)
    if broker.embedded:
        outages.patiently(broker.declare)  # processes that create its tables at once collide
    quiet = {"quiet": True, "without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    try:
        broker.app.Worker(concurrency=1, pool_cls="solo", **quiet).start()
    finally:
        stopping.set()
        threads.shutdown()
