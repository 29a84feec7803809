"""The queue's state changes, on real SQLite and Postgres."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from testbed.stack import Stack
from uapforge.db import artifacts, jobs, projects, queue, submissions, tables
from uapforge.db.database import Now
from uapforge.errors import LimitError
from uapforge.pipelines import sweeps
from uapforge.schemas.bodies import Failure, Progress
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

SPEC = {"model": "timm/resnet18", "data_free": True}


@pytest.fixture(scope="module")
def database(kind, tmp_path_factory):
    """Migrated by four processes at once."""
    with Stack(tmp_path_factory.mktemp("queue"), kind) as stack:
        code = "from uapforge.db.database import *; database = Database(Settings()); input(); database.open()"
        starters = [subprocess.Popen([sys.executable, "-c", code], env=stack.environment(), stdin=-1) for _ in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda process: process.communicate(b"go\n"), starters))
        assert [process.returncode for process in starters] == [0] * 4
        yield stack.database()


@pytest.fixture
def do(database):
    def change(function, *arguments):
        with database.writing() as connection:
            return function(connection, *arguments)

    change(lambda connection: connection.execute(tables.jobs.delete()))
    return change


def submit(do, project="default", **fields):
    return do(submissions.submit_job, Settings(), project, JobSpec(**SPEC, **fields), None)


def test_the_migrations_give_the_schema_of_the_tables(do):
    assert do(lambda connection: compare_metadata(MigrationContext.configure(connection), tables.metadata)) == []


def test_a_hardening_job_is_refused_if_its_model_would_pass_the_quota(do):
    spec = JobSpec(model="timm/resnet18", dataset="photos", harden={})
    with pytest.raises(LimitError, match="may store 0 bytes"):
        do(submissions.submit_job, Settings(max_project_bytes=0), "default", spec, None)


def test_racing_workers_claim_each_job_once(do):
    submitted = [submit(do) for _ in range(40)]
    with ThreadPoolExecutor(8) as threads:
        claims = list(threads.map(lambda number: do(queue.claim, f"worker{number}", 60), range(48)))
    assert sorted(claim.job_id for claim in claims if claim) == sorted(submitted)


def test_a_worker_that_lost_its_lease_can_write_nothing(do):
    job_id = submit(do)
    old = do(queue.claim, "frozen", -1)
    assert do(queue.requeue_expired) == [job_id]
    new = do(queue.claim, "frozen", 60)
    writes = [
        (queue.heartbeat, 60),
        (queue.report, Progress(phase="fitting"), [], b"delta"),
        (queue.checkpoint, 1, b"state"),
        (queue.retry, "cause", 0),
        (queue.hand_back,),
        (queue.fail, Failure(kind="bad_input", message="no")),
    ]
    assert not any(do(write, old, *rest) for write, *rest in writes)
    assert do(artifacts.get, job_id, "delta") is None and do(queue.heartbeat, new, 60)


def test_three_lost_attempts_fail_the_job_but_handing_back_uses_none(do):
    job_id = submit(do)
    for _ in range(5):
        do(queue.hand_back, do(queue.claim, "polite", 60))
    for attempt in (1, 2, 3):
        assert do(queue.claim, "doomed", -1).attempt == attempt
        do(queue.requeue_expired)
    job = do(jobs.get, "default", job_id)
    assert job.status == "failed" and "3 attempts: the worker stopped answering" in job.error.message


def test_priority_goes_first_and_a_sweep_last(do):
    do(submissions.submit_sweep, Settings(), "default", sweeps.SweepSpec(spec=SPEC), None)
    usual, urgent = submit(do), submit(do, priority=5)
    assert do(jobs.get, "default", usual).queue_position == 2
    assert [do(queue.claim, "worker", 60).job_id for _ in range(2)] == [urgent, usual]


def test_projects_take_turns_whatever_their_priorities(do):
    do(projects.create_token, "small", "any", "read")
    large = [submit(do, priority=10) for _ in range(4)]
    small = [submit(do, "small") for _ in range(2)]
    first = {do(queue.claim, "worker", 60).job_id for _ in range(4)}
    assert first == {*large[:2], *small}


def test_a_job_waits_for_the_delta_that_it_starts_from(do):
    source = submit(do)
    dependent = submit(do, start_from=source, priority=10)
    assert do(queue.claim, "one", 60).job_id == source and do(queue.claim, "two", 60) is None
    do(queue.cancel, source)
    assert do(queue.claim, "two", 60).job_id == dependent


def test_retention_deletes_only_ended_jobs_that_nothing_needs(do):
    old, needed, waiting = submit(do), submit(do), submit(do)
    submit(do, start_from=needed)
    do(artifacts.put, old, "delta", b"delta")
    for job_id in (old, needed):
        do(queue.cancel, job_id)
    assert do(jobs.delete_older, 3600) == 0 and do(jobs.delete_older, -1) == 1
    assert do(jobs.last_events, [old, needed, waiting]).keys() == {needed, waiting}
    assert do(artifacts.get, old, "delta") is None


def test_a_checkpoint_is_kept_in_parts_and_replaced_whole(do, monkeypatch):
    monkeypatch.setattr(artifacts, "_PART_BYTES", 7)
    job_id, claim = submit(do), do(queue.claim, "worker", 30)
    for state in (bytes(range(200)), b"shorter, in three"):
        do(queue.checkpoint, claim, 1, state)
        assert do(artifacts.checkpoint, job_id) == state
    do(queue.cancel, job_id)
    assert do(artifacts.checkpoint, job_id) is None


def test_an_outage_uses_no_attempt_and_its_clock_restarts_once_the_job_gets_further(do):
    job_id = submit(do)

    def tried(seconds_ago=None):
        earlier = {"outage_since": Now() - seconds_ago} if seconds_ago else {}
        do(lambda connection: connection.execute(tables.jobs.update().values(held_until=0, **earlier)))
        return do(queue.claim, "worker", 30)

    for _ in range(2 * queue.ATTEMPTS):
        do(queue.wait_out, tried(), "the hub is down", 100)
        assert not do(queue.claim, "worker", 30)
    do(queue.checkpoint, claim := tried(seconds_ago=500), 1, b"state")
    do(queue.wait_out, claim, "the hub is down", 100)
    assert (claim.attempt, do(jobs.get, "default", job_id).status) == (1, "queued")
    do(queue.wait_out, tried(seconds_ago=500), "the hub is down", 100)
    assert do(jobs.get, "default", job_id).error.message == "the hub is down; waited 500 s"
