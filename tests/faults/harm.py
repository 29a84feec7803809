"""Faults to inflict on a running stack, and the audit of what became of its jobs."""

import contextlib
import resource
import signal
import subprocess
import time

import psutil

from testbed.stack import JOB, eventually
from uapforge.schemas.bodies import ENDED

QUICK = {"lease_seconds": 4, "checkpoint_seconds": 0.2}
SPEC = JOB | {"budget": {"gradients": 3072}}


def kill_job_process(stack):
    with contextlib.suppress(psutil.NoSuchProcess):
        stack.job_process().kill()


def kill_worker(stack):
    family = stack.family("worker")
    stack.kill("worker")
    stack.start("worker")
    eventually(lambda: not any(map(is_alive, family)))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def stop_worker(stack):
    assert stack.stop("worker") in (0, -signal.SIGTERM)  # the second, if it was still starting
    stack.start("worker")


def freeze_worker(stack):
    """Past its lease. It then comes back, and tries to write."""
    family = stack.family("worker")
    to_each(family, psutil.Process.suspend)
    time.sleep(1.4 * QUICK["lease_seconds"])
    to_each(family, psutil.Process.resume)


def kill_api(stack):
    stack.kill("api")
    stack.start("api")


def fill_disk(stack):
    """For two seconds no API or worker process can write to a file, as on a disk with no room."""

    for size, seconds in ((0, 2), (resource.RLIM_INFINITY, 0)):
        limits = (size, resource.RLIM_INFINITY)
        to_each(stack.family("worker") + stack.family("api"), psutil.Process.rlimit, resource.RLIMIT_FSIZE, limits)
        time.sleep(seconds)


def restart_redis(stack):
    stack.kill("redis")
    time.sleep(1)
    stack.start("redis")


def flush_redis(stack):
    subprocess.run(["redis-cli", "-p", str(stack.redis_port), "flushall"], check=True, capture_output=True)


def restart_postgres(stack):
    stack.postgres.crash()
    assert stack.http.get("/readyz").status_code == 503
    stack.postgres.start()


def to_each(processes, action, *arguments):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process, *arguments)


ANYWHERE = [kill_job_process, kill_worker, stop_worker, freeze_worker, kill_api, fill_disk]
FAULTS = {"embedded": ANYWHERE, "teams": [*ANYWHERE, restart_redis, flush_redis, restart_postgres]}


def delta_hash(job):
    return job.result.provenance.hashes["delta"]


def audit(stack, job_id, expected_hash, cancelled=False):
    """The job ended once, and with the δ of an undisturbed run."""
    job = stack.client.wait(job_id, 180)
    endings = stack.http.get(f"/v1/jobs/{job_id}/events").text.count
    assert [status for status in ENDED for _ in range(endings(f"event: {status}\n"))] == [job.status]
    if not (cancelled and job.status == "cancelled"):
        assert job.status == "succeeded", job.error
        assert delta_hash(job) == expected_hash
        steps = [point.step for point in stack.client.curve(job_id)]
        assert steps == sorted(set(steps)) and steps[0] == 1
    return job
