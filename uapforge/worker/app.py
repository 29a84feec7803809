"""The Celery worker: one prefork process a device, each with its supervisor."""

import logging
import mmap
import os
import shutil
import socket
import subprocess
from typing import Any

from celery import signals
from celery.utils.log import current_process_index

from uapforge.db import workers
from uapforge.db.database import Database, patiently
from uapforge.errors import UapforgeError
from uapforge.service import logs
from uapforge.service.broker import WAKE_UP, Broker
from uapforge.service.reconciler import Reconciler, Repeater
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
    database, broker, names = Database(settings), Broker(settings), devices(settings.device)
    patiently(database.migrate)
    database.disconnect()  # no connection may cross the fork
    stopping = mmap.mmap(-1, 1)  # one byte, shared with the forked processes
    supervisors: list[Supervisor] = []

    def begin(**_: Any) -> None:
        supervisor = Supervisor(settings, database, names[current_process_index(base=0)], lambda: bool(stopping[0]))
        supervisors.append(supervisor)
        presence = Repeater(supervisor.announce, settings.lease_seconds / 6)
        for chore in (presence, *Reconciler(settings, database, broker).threads):
            chore.start()
        log.info("worker %s is ready on %s", supervisor.id, supervisor.device)

    def stop(**_: Any) -> None:
        stopping[0] = 1

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_process_init.connect(begin, weak=False)
    signals.worker_shutting_down.connect(stop, weak=False)
    signals.worker_process_shutdown.connect(lambda **_: supervisors[0].retire(), weak=False)

    def look_for_work() -> None:
        supervisors[0].drain()

    broker.app.task(name=WAKE_UP)(look_for_work)
    if broker.embedded:
        patiently(broker.declare)  # processes that create its tables at once collide
    quiet = {"quiet": True, "without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    broker.app.Worker(concurrency=len(names), pool_cls="prefork", **quiet).start()
