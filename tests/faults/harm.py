"""Faults to inflict on a running stack, and the audit of what became of its jobs."""

import contextlib
import os
import resource
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from testbed.stack import JOB, eventually
from uapforge.db import assets
from uapforge.schemas.bodies import ENDED

QUICK = {"lease_seconds": 4, "checkpoint_seconds": 0.2}
SPEC = JOB | {"budget": {"gradients": 3072}}
FIRST = SPEC | {"tags": ["first"]}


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


def stop_postgres(stack):
    """For longer than a lease."""
    stack.postgres.crash()
    refused = stack.http.get("/v1/jobs")
    assert refused.status_code == 503 and "Retry-After" in refused.headers
    time.sleep(1.2 * QUICK["lease_seconds"])
    stack.postgres.start()


def cached_files(stack):
    return [file for file in stack.folder.glob("*/cache/**/*") if file.is_file() and not file.is_symlink()]


def empty_caches(stack):
    """As a temp cleaner does, which leaves the folders."""
    for file in cached_files(stack):
        file.unlink(missing_ok=True)


def corrupt_caches(stack):
    """Every other file is cut short, and the rest have their middle overwritten."""
    for number, path in enumerate(cached_files(stack)):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            if "refs" not in path.parts:
                file.seek(path.stat().st_size // 2)
                file.truncate() if number % 2 else file.write(b"\x55" * min(20_000, file.tell()))


def cut_off_s3(stack):
    _cut_off(stack, stack.s3)


def cut_off_hub(stack):
    _cut_off(stack, stack.hub)


def _cut_off(stack, relay):
    """With nothing cached. It lasts into the faults that follow."""
    relay.outage = "dropped" if time.time_ns() // 1000 % 2 else 503
    empty_caches(stack)
    threading.Timer(10, setattr, (relay, "outage", None)).start()


def lose_upload(stack):
    """The dataset is truncated in the store, and uploaded again. A job that began in between would rightly fail."""
    stack.stop("worker")
    with stack.database().reading() as connection:
        key = assets.find(connection, "default", "dataset", JOB["dataset"]).key
    if stack.s3:
        stack.bucket.pipe(f"bucket/uapforge/{key}", b"cut")
    else:
        os.truncate(stack.settings["home"] / "store" / key, 3)
    stack.client.add("dataset", JOB["dataset"], stack.dataset)
    stack.start("worker")


def flood(stack):
    """Reports and repeated submissions, beside a silent upload; then the processes that drew the reports are killed."""
    done = next(stack.client.jobs(status="succeeded", tag="first"))
    with stack.silent_upload(), ThreadPoolExecutor(33) as threads:
        reports = [threads.submit(stack.client.download, done.id, "report") for _ in range(3)]
        repeats = [threads.submit(stack.client.submit, FIRST, "first") for _ in range(30)]
        assert all(b"image/svg" in each.result() for each in reports) and {each.result().id for each in repeats} == {
            done.id
        }
    to_each(stack.family("api")[1:], psutil.Process.kill)


def to_each(processes, action, *arguments):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process, *arguments)


_ANYWHERE = [kill_job_process, kill_worker, stop_worker, freeze_worker, kill_api, fill_disk]
_ANYWHERE += [empty_caches, corrupt_caches, cut_off_hub, lose_upload, flood]
COSTLY = {kill_job_process, kill_worker, freeze_worker, fill_disk, corrupt_caches}
"""Those that may rightly cost the running job an attempt."""
FAULTS = {
    "embedded": _ANYWHERE,
    "teams": [*_ANYWHERE, restart_redis, flush_redis, restart_postgres, stop_postgres, cut_off_s3],
}


def delta_hash(job):
    """For a hardening job, of the δ that was fitted on the trained model."""
    return (job.result.after if job.hardens else job.result).provenance.hashes["delta"]


def audit(stack, job_id, expected_hash, cancelled=False):
    """The job ended once, and with the δ of an undisturbed run."""
    job = stack.client.wait(job_id, 600)
    endings = stack.http.get(f"/v1/jobs/{job_id}/events").text.count
    assert [status for status in ENDED for _ in range(endings(f"event: {status}\n"))] == [job.status]
    if not (cancelled and job.status == "cancelled"):
        assert job.status == "succeeded", job.error
        assert delta_hash(job) == expected_hash
        steps = [point.step for point in stack.client.curve(job_id)]
        assert steps == sorted(set(steps)) and steps[0] == 1
    return job
