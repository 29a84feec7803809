"""A job's life over HTTP, on both deployments."""

import csv
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import uapforge
from testbed import toy
from testbed.stack import JOB, LONG_JOB, eventually


def events(stack, job_id, **headers):
    blocks = stack.http.get(f"/v1/jobs/{job_id}/events", headers=headers).text.strip().split("\n\n")
    return [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks if "data: " in block]


@pytest.fixture(scope="module")
def done(stack):
    reply = stack.http.post("/v1/jobs", json=JOB | {"tags": {"team": "<b>vision</b>"}})
    assert reply.status_code == 202 and reply.headers["location"] == f"/v1/jobs/{reply.json()['id']}"
    return stack.client.wait(reply.json()["id"], 120)


def test_the_service_gives_the_delta_of_a_run_in_process(stack, done, toy_model, toy_data):
    assert (done.status, done.attempt, done.progress.fraction) == ("succeeded", 1, 1)
    local = uapforge.attack(toy_model, toy_data, budget=JOB["budget"])
    assert np.array_equal(stack.client.perturbation(done.id), local.delta)
    assert done.result.fooling_rate == local.result.fooling_rate > done.result.controls.noise + 0.2


def test_every_download_holds_the_same_job(stack, done):
    def download(what, format):
        return stack.client.download(done.id, what, format)

    delta, curve = stack.client.perturbation(done.id), stack.client.curve(done.id)
    assert (delta.dtype, delta.shape) == (np.float32, (3, 16, 16))
    assert np.array_equal(safetensors.numpy.load(download("perturbation", "safetensors"))["delta"], delta)
    assert Image.open(io.BytesIO(download("perturbation", "png"))).size == (16, 16)
    rows = list(csv.DictReader(download("curve", "csv").decode().splitlines()))
    assert [float(row["loss"]) for row in rows] == [point.loss for point in curve] and curve[-1].gradient_images == 512
    for format in ("html", "md", "junit"):
        assert f"{done.result.fooling_rate:.1%}" in download("report", format).decode()
    page = download("report", "html").decode()
    assert "<b>vision" not in page and "lower bound" in page and 'src="http' not in page


def test_a_delta_keeps_its_fitting_images_as_a_job_and_as_a_download(stack, done, tmp_path):
    (tmp_path / "delta").write_bytes(stack.client.download(done.id, "perturbation", "safetensors"))
    assert stack.client.add("perturbation", "downloaded", tmp_path / "delta").summary["fitted_on"] == ["toy"]
    for name in (done.id, "downloaded"):
        result = stack.client.wait(stack.client.submit(JOB | {"start_from": name, "split_seed": 1}).id, 120).result
        assert result.scored_on == "held_out" and result.has("overlap") and result.images == 180


def test_the_stream_ends_with_the_job_and_resumes_from_an_id(stack, done):
    whole = events(stack, done.id)
    assert [event["id"] for event in whole] == [str(n + 1) for n in range(len(whole))]
    assert [e["event"] for e in whole if e["event"] != "progress"] == ["queued", "running", "succeeded"]
    assert events(stack, done.id, **{"Last-Event-ID": "3"}) == whole[3:]
    assert events(stack, done.id, **{"Last-Event-ID": whole[-1]["id"]}) == []
    assert stack.http.get("/v1/jobs/unknown/events").status_code == 404


def test_a_failed_job_keeps_its_cause_and_the_next_one_runs(stack, tmp_path):
    images, labels = toy.stripes(200)
    np.savez(tmp_path / "shifted.npz", images=images, labels=(labels + 1) % 4)
    stack.client.add("dataset", "shifted", tmp_path / "shifted.npz")
    broken, sound = (stack.client.submit(JOB | {"dataset": name}) for name in ("shifted", "stripes"))
    failed = stack.client.wait(broken.id, 120)
    assert (failed.status, failed.error.kind, failed.result) == ("failed", "invalid_setup", None)
    assert stack.http.get(f"/v1/jobs/{broken.id}/perturbation").status_code == 409
    assert ElementTree.fromstring(stack.client.download(broken.id, "report", "junit")).find(".//error") is not None
    assert stack.client.wait(sound.id, 120).status == "succeeded"


def test_a_running_job_shows_an_eta_and_cancel_keeps_its_delta(stack):
    running, waiting = stack.client.submit(LONG_JOB), stack.client.submit(JOB)
    eventually(lambda: (progress := stack.client.job(running.id).progress) and progress.eta_seconds)
    assert stack.client.job(waiting.id).queue_position == 1
    assert [(worker.device, worker.job_id) for worker in stack.client.workers()] == [("cpu", running.id)]
    assert stack.http.get(f"/v1/jobs/{running.id}/perturbation").status_code == 409
    assert stack.http.delete("/v1/datasets/stripes").status_code == 409
    assert [stack.client.cancel(job.id).status for job in (waiting, running, running)] == ["cancelled"] * 3
    assert [event.status for event in stack.client.stream(waiting.id)] == ["queued", "cancelled"]
    scored = stack.client.wait(stack.client.submit(JOB | {"perturbation": running.id}).id, 120)
    assert scored.result.fooling_rate > scored.result.controls.noise
    assert scored.result.has("partial_perturbation") and not scored.result.perturbation.finished
    assert b"One partial" in stack.client.download(scored.id, "report", "md")
    assert stack.http.post(f"/v1/jobs/{scored.id}/cancel").status_code == 409


def test_lists_are_filtered_and_paged(stack):
    ids = [stack.client.submit(JOB | {"tags": ["paged", f"n={n % 2}"]}).id for n in range(5)]
    for job_id in ids:
        stack.http.post(f"/v1/jobs/{job_id}/cancel")

    def listed(**filters):
        return [job.id for job in stack.client.jobs(page_size=2, **filters)]

    assert listed(tag="paged") == ids[::-1]
    assert listed(tag=["paged", "n=1"], model="toy", dataset="stripes") == [ids[3], ids[1]]
    assert listed(tag="paged", status="failed") == listed(tag="paged", prior="margin") == []


def test_a_repeated_submission_makes_one_job(stack):
    first, again = (stack.client.submit(JOB, "build-17") for _ in range(2))
    assert first.id == again.id
    other = stack.http.post("/v1/jobs", json=JOB | {"seed": 1}, headers={"Idempotency-Key": "build-17"})
    assert other.status_code == 409


def test_a_typo_is_shown_its_name_among_many(served, tmp_path):
    for number in range(6):
        served.client.add("dataset", f"another-{number}", toy.write_npz(tmp_path / "few.npz", 8))
    assert "known: stripes, " in served.http.post("/v1/jobs", json=JOB | {"dataset": "strips"}).text


@pytest.mark.parametrize(
    ("change", "field", "fix"),
    [
        ({"xi": 10}, "xi", '"10/255"'),
        ({"xi": float("nan")}, "xi", "finite"),
        ({"dataset": "strips"}, "dataset", "stripes"),
        ({"dataset": "/srv/images"}, "dataset", "not paths"),
        ({"model": "https://example.org/model.zip"}, "model", "not paths or URLs"),
        ({"model": "a\0"}, "model", "control characters"),
        ({"model": "\ud800"}, "model", "string"),
        ({"start_from": "nothing"}, "start_from", "perturbations add"),
        ({"budget": {"gradients": 10**9}}, "budget", "at most"),
        ({"budget": {"queries": 10**9}}, "budget", "at most"),
        ({"fit_on": "nothing"}, "fit_on", "no model named"),
    ],
)
def test_a_bad_spec_gets_a_422_with_field_and_fix(stack, change, field, fix):
    reply = stack.http.post("/v1/jobs", content=json.dumps(JOB | change), headers={"Content-Type": "application/json"})
    (problem,) = reply.json()["detail"]
    assert (reply.status_code, problem["loc"][1]) == (422, field) and fix in problem["msg"]


def test_a_transfer_sweep_scores_each_delta_on_the_same_held_out_images(stack, toy_model):
    stack.client.add("model", "twin", toy_model)
    request = {"spec": JOB, "form": "transfer", "models": ["toy", "twin"], "seeds": [0, 1]}
    sweep_id = stack.client.submit_sweep(request).id
    sweep = eventually(lambda: (found := stack.client.sweep(sweep_id)).ended_jobs == 8 and found)
    assert sweep.status == "succeeded" and len(sweep.cells) == 4
    assert len({tuple(cell.rates) for cell in sweep.cells}) == 1  # the twins are one model
    assert b"Fitted on" in stack.client.sweep_report(sweep_id)
    stack.client.delete("sweep", sweep_id)
    assert list(stack.client.jobs(sweep=sweep_id)) == []


def test_metrics_and_logs_tell_of_the_job_but_not_of_the_token(stack, done):
    assert 'uapforge_jobs{project="default",status="succeeded"}' in stack.http.get("/metrics").text
    lines = [json.loads(line) for line in stack.logs().splitlines() if done.id in line]
    assert "succeeded" in [line["message"] for line in lines if line["job_id"] == done.id]
    assert stack.settings["token"] not in stack.logs()


def test_a_search_finds_parts_of_names_in_any_case(stack):
    job = stack.client.cancel(stack.client.submit(LONG_JOB | {"tags": ["Öl_100%"]}).id)
    for words in ("öL_1", " TO\tripes 0% ", job.id[:5]):
        assert job.id in [each.id for each in stack.client.jobs(search=words)]
    for words in ("ö__100", "model", "toy \0"):
        assert job.id not in [each.id for each in stack.client.jobs(search=words)]


def test_a_long_job_reports_between_the_points_of_its_curve(served):
    """A point comes every 2,000 images, which take many seconds one at a time."""
    job = served.client.submit(LONG_JOB | {"tuning": {"batch_size": 1}})
    try:
        fitting = (e for e in served.client.stream(job.id) if e.progress and e.progress.step > 1 and not e.points)
        first, second = (next(fitting).progress for _ in range(2))
    finally:
        served.client.cancel(job.id)
    assert first.step < second.step < 2000 and first.seconds < second.seconds
