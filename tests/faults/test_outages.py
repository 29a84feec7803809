"""What the service reaches outside itself goes away for a while."""

import shutil
import time

import pytest

from testbed import toy
from testbed.stack import HUB_MODEL, JOB, LONG_JOB, Stack, eventually, stocked
from tests.faults import harm


@pytest.fixture(scope="module")
def remote(tmp_path_factory, toy_model, toy_data):
    """Its worker has a home of its own, and shares only the URLs."""
    folder = tmp_path_factory.mktemp("outages")
    urls = {"database_url": f"sqlite:///{folder}/db", "broker_url": f"sqla+sqlite:///{folder}/broker"}
    with Stack(folder, "embedded", outage_seconds=8, **urls) as stack:
        stack.with_s3().with_hub(toy_model).start("worker", home=folder / "elsewhere").start("api")
        yield stocked(stack, toy_model, toy_data)


def waiting(stack, spec, service):
    job_id = stack.client.submit(spec).id
    eventually(lambda: f"{service} is unavailable" in (stack.client.job(job_id).notice or ""))
    return job_id


@pytest.mark.parametrize("how", ["dropped", 503])
def test_without_s3_a_job_waits_and_an_upload_is_told_to_retry(remote, tmp_path, how):
    shutil.rmtree(remote.folder / "elsewhere/cache", ignore_errors=True)
    body = toy.write_npz(tmp_path / "new.npz", 20).read_bytes()
    with remote.s3.down(how):
        refused = remote.http.post("/v1/datasets?name=new", content=body)
        job_id = waiting(remote, JOB, "the file store")
    assert (refused.status_code, refused.json()["detail"]) == (503, "the file store is unavailable")
    assert "Retry-After" in refused.headers
    job = remote.client.wait(job_id, 60)
    assert (job.status, job.attempt) == ("succeeded", 1)


def test_a_file_lost_from_s3_is_named_and_mended_and_a_deleted_one_is_freed(remote, tmp_path):
    before, source = set(remote.bucket.find("bucket")), toy.write_npz(tmp_path / "data.npz", 200, seed=3)
    remote.client.add("dataset", "fragile", source)
    (key,) = set(remote.bucket.find("bucket")) - before
    remote.bucket.pipe(key, remote.bucket.cat(key)[::-1])
    spec = JOB | {"dataset": "fragile"}
    assert "'fragile' is missing or damaged" in remote.client.wait(remote.client.submit(spec).id, 60).error.message
    remote.client.add("dataset", "fragile", source)
    assert remote.client.wait(remote.client.submit(spec).id, 60).status == "succeeded"
    with remote.s3.down():
        remote.client.delete("dataset", "fragile")
    remote.client.delete("dataset", remote.client.add("dataset", "other", toy.write_npz(tmp_path / "o.npz", 9)).name)
    assert set(remote.bucket.find("bucket")) == before


def test_a_job_waits_for_the_hub_within_a_bound_and_a_wrong_name_fails_at_once(remote):
    spec, client = JOB | {"model": HUB_MODEL}, remote.client
    with remote.hub.down(503):
        error = client.wait(waiting(remote, spec, "the model hub"), 120).error
        assert error.kind == "could_not_run" and "the model hub is unavailable; waited" in error.message
    with remote.hub.down():
        job_id = waiting(remote, spec, "the model hub")
    assert client.wait(job_id, 60).status == "succeeded"
    assert client.wait(client.submit(JOB | {"model": "someone/typo"}).id, 60).error.kind == "bad_input"


def test_damage_to_every_cache_changes_no_result(remote):
    def deltas():
        jobs = [remote.client.submit(JOB | {"model": model}).id for model in ("toy", HUB_MODEL)]
        return [harm.delta_hash(remote.client.wait(job, 60)) for job in jobs]

    expected = deltas()
    for damage in (harm.corrupt_caches, harm.empty_caches):
        damage(remote)
        remote.job_process().kill()  # it keeps models in memory
        time.sleep(0.2)
        assert deltas() == expected


@pytest.mark.parametrize("kind", ["teams"], indirect=True)
def test_a_database_outage_longer_than_the_lease_uses_no_attempt(kind, tmp_path, toy_model, toy_data):
    with Stack(tmp_path, kind, **harm.QUICK) as stack:
        stocked(stack.start("worker").start("api"), toy_model, toy_data)
        job_id = stack.client.submit(LONG_JOB).id
        eventually(lambda: stack.client.job(job_id).progress)
        harm.stop_postgres(stack)
        time.sleep(harm.QUICK["lease_seconds"])
        job = stack.client.job(job_id)
        assert (job.status, job.attempt) == ("running", 1)
