"""Keeps gates, the broker and the file store in step with the database. Every API and worker runs one."""

import logging
import threading
import time
from collections.abc import Callable

from uapforge import outages
from uapforge.db import assets, jobs, queue, workers
from uapforge.db.database import Database
from uapforge.service.broker import Broker
from uapforge.service.file_store import FileStore
from uapforge.service.gate_steps import advance_gates
from uapforge.settings import Settings

log = logging.getLogger(__name__)
_WAKE_UPS = 4


class Repeater(threading.Thread):
    """Calls `chore` every so often, or sooner when nudged. A failure is logged once, and tried again."""

    def __init__(self, chore: Callable[[], object], seconds: float) -> None:
        super().__init__(daemon=True, name=chore.__name__)
        self._chore, self._seconds = chore, seconds
        self._nudged, self._stopped = threading.Event(), False

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self) -> None:
        self._stopped = True
        self.nudge()

    def run(self) -> None:
        failing = False
        while not self._stopped:
            self._nudged.clear()
            try:
                self._chore()
                failing = False
            except Exception as error:  # whatever is down, this thread must outlive it
                if not failing:
                    log.warning("%s failed and will be tried again: %s", self.name, outages.with_cause(error))
                failing = True
            time.sleep(0.02)  # a burst of nudges is served by one round
            self._nudged.wait(self._seconds)


class Reconciler:
    """Each chore has a thread, so that a broker that hangs delays no lease and no submission."""

    def __init__(self, settings: Settings, database: Database, broker: Broker) -> None:
        self.settings, self.database, self.broker, self.file_store = settings, database, broker, FileStore(settings)
        self._reached_at = self._lenient_until = time.monotonic()
        self.waking = Repeater(self.wake_workers, 1)
        self.gating = Repeater(self.move_gates_on, 1)
        self.threads = [
            self.waking,
            self.gating,
            Repeater(self.requeue_expired, settings.lease_seconds / 10),
            Repeater(self.free_space, settings.lease_seconds),
        ]

    def wake_workers(self) -> None:
        with self.database.reading() as connection:
            wanted = workers.any_idle(connection) and queue.claimable(connection, _WAKE_UPS)
        if wanted:
            self.broker.top_up(wanted)

    def move_gates_on(self) -> None:
        if advance_gates(self.settings, self.database):
            self.waking.nudge()

    def requeue_expired(self) -> None:
        """No lease could be renewed while the database was away, so workers first get the time to."""
        with self.database.writing() as connection:
            now, lease = time.monotonic(), self.settings.lease_seconds
            if now - self._reached_at > lease / 2:
                self._lenient_until = now + lease / 2
            expired = queue.requeue_expired(connection) if now >= self._lenient_until else []
        self._reached_at = now
        for job_id in expired:
            log.warning("the lease ran out", extra={"job_id": job_id})
            self.waking.nudge()

    def free_space(self) -> None:
        if days := self.settings.retention_days:
            with self.database.writing() as connection:
                jobs.delete_older(connection, days * 86400)
        with self.database.writing() as connection:
            keys = assets.condemn_unused(connection)
        for key in keys:
            self.file_store.delete(key)
            with self.database.writing() as connection:
                assets.forget(connection, key)
