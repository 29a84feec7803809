"""A few of the soak's faults, each with what it must lead to."""

from pathlib import Path

import pytest
import torch

from testbed.stack import HARDENING, JOB, LONG_JOB, Stack, eventually, stocked
from tests.faults import harm
from uapforge.files import archives
from uapforge.pipelines.checks import attack_doubt


@pytest.fixture(scope="module")
def victim(kind, tmp_path_factory, toy_model, toy_data):
    with Stack(tmp_path_factory.mktemp("faults"), kind, **harm.QUICK) as stack:
        yield stocked(stack.start("api").start("worker"), toy_model, toy_data)


@pytest.fixture(scope="module")
def undisturbed(victim):
    return harm.delta_hash(victim.client.wait(victim.client.submit(harm.SPEC).id, 120))


def under_way(stack, spec=harm.SPEC, phase="fitting"):
    job_id = stack.client.submit(spec).id
    eventually(
        lambda: (progress := stack.client.job(job_id).progress) and progress.phase == phase and progress.step > 25
    )
    return job_id


@pytest.mark.parametrize(("fault", "attempt"), [(harm.kill_worker, 2), (harm.freeze_worker, 2), (harm.stop_worker, 1)])
def test_a_job_resumes_from_its_checkpoint_to_the_same_delta(victim, undisturbed, fault, attempt):
    job_id = under_way(victim)
    fault(victim)
    job = harm.audit(victim, job_id, undisturbed)
    assert job.attempt == attempt and job.resumed_from_step > 0


def test_a_stream_and_a_job_outlive_the_services_around_them(victim, undisturbed):
    job_id = under_way(victim)
    stream = victim.client.stream(job_id)
    seen = [next(stream)]
    (harm.restart_postgres if victim.postgres else harm.fill_disk)(victim)
    harm.kill_api(victim)
    seen += stream
    harm.audit(victim, job_id, undisturbed)
    assert seen == list(victim.client.stream(job_id))


@pytest.mark.parametrize("kind", ["teams"], indirect=True)
def test_hardening_resumes_after_a_kill_and_stores_one_model(victim, cli, monkeypatch):
    client = victim.client
    job_id = under_way(victim, HARDENING | {"budget": {"gradients": 3200}}, "training")
    harm.kill_worker(victim)
    job = client.wait(job_id, 240)
    assert job.attempt == 2 and job.resumed_from_step > 0 and client.curve(job_id)[-1].gradient_images == 3200
    (stored,) = [model for model in client.assets("model") if model.summary.get("job") == job_id]
    assert stored.name == job.result.stored_as and stored.summary["parent"] == "toy"

    monkeypatch.setenv("UAPFORGE_URL", victim.url)
    monkeypatch.setenv("UAPFORGE_TOKEN", victim.settings["token"])
    cli(f"jobs download {job_id} --out out")
    (hashes,) = job.result.after.provenance.files.values()
    assert archives.sha256_of(Path("out/model/model.safetensors")) == hashes["model.safetensors"]
    assert "The original → the copy" in Path("out/report.html").read_text("utf-8")
    assert "was uploaded" in cli("models download toy own", 2)
    again = client.wait(client.submit(JOB | {"model": stored.name}).id, 120).result
    assert again.provenance.files[stored.name] == hashes

    victim.http.put("/v1/models/shipped", json={"sha256": client.asset("model", "toy").sha256})
    (copy,) = client.history("toy").copies
    assert [each.thorough for each in copy.measurements.values()] == [not attack_doubt([job.result.after])]
    assert copy.name == stored.name not in [each.name for each in client.histories()]
    victim.http.put("/v1/models/shipped", json={"sha256": copy.sha256})
    history = client.history("shipped")
    assert history.versions[-1].measurements == copy.measurements and history.series[0].trend


@pytest.mark.parametrize("kind", ["teams"], indirect=True)
def test_a_job_is_accepted_while_redis_is_down_and_runs_once_it_is_back(victim, undisturbed):
    victim.kill("redis")
    job_id = victim.client.submit(harm.SPEC).id
    victim.start("redis")
    assert harm.audit(victim, job_id, undisturbed).attempt == 1


@pytest.mark.parametrize("kind", ["embedded"], indirect=True)
def test_a_job_that_crashes_and_hangs_its_process_fails_alone(victim, undisturbed):
    victim.stop("worker")
    victim.start("worker", stall_seconds=3)
    job_id = victim.client.submit(LONG_JOB).id
    for attempt, action in enumerate(["suspend", "kill", "kill"], 1):
        eventually(lambda: (job := victim.client.job(job_id)).status == "running" and job.attempt == attempt)  # noqa: B023
        getattr(victim.job_process(), action)()
    assert "3 attempts: the job's process was killed by SIGKILL" in victim.client.wait(job_id, 60).error.message
    assert "did no work for 3 s" in next(event.message for event in victim.client.stream(job_id) if event.message)
    victim.stop("worker")
    victim.start("worker")
    harm.audit(victim, victim.client.submit(harm.SPEC).id, undisturbed)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_worker_finds_its_gpu_and_resumes_a_job_there(tmp_path, toy_model, toy_data):
    with Stack(tmp_path, "embedded", device="auto", **harm.QUICK) as stack:
        stocked(stack.start("api").start("worker"), toy_model, toy_data)
        job_id = under_way(stack, LONG_JOB | {"budget": {"gradients": 100_000}})
        harm.kill_worker(stack)
        job = stack.client.wait(job_id, 120)
    assert job.attempt == 2 and job.resumed_from_step > 0 and job.result.cost.gradient_images == 100_000
    assert job.result.provenance.device == torch.cuda.get_device_name() and job.result.provenance.plan["cuda_graph"]
    assert job.result.fooling_rate > job.result.controls.noise + 0.2
