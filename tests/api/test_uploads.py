import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from testbed import toy
from testbed.stack import JOB, LONG_JOB, Stack, eventually, stocked
from uapforge.client import Client
from uapforge.errors import ConflictError, InputError, LimitError, UapforgeError
from uapforge.files.archives import sha256_of


def leftovers(stack):
    return list(stack.settings["home"].glob("incoming/*"))


def stored(stack):
    return set(stack.settings["home"].glob("store/*"))


def test_known_bytes_are_neither_sent_nor_stored_again(served, toy_data):
    before, sent = stored(served), []
    again = served.client.add("dataset", "again", toy_data, lambda *progress: sent.append(progress))
    assert again.sha256 == served.client.asset("dataset", "stripes").sha256
    assert not sent and stored(served) <= before


def test_reusing_a_name_changes_no_submitted_job_and_deleting_it_frees_every_version(served, tmp_path):
    before = stored(served)
    served.client.add("dataset", "moving", toy.write_npz(tmp_path / "first.npz", 100, seed=1))
    (first,) = stored(served) - before
    blocker, job = served.client.submit(LONG_JOB), served.client.submit(JOB | {"dataset": "moving"})
    served.client.add("dataset", "moving", toy.write_npz(tmp_path / "second.npz", 200, seed=2))
    served.client.cancel(blocker.id)
    assert served.client.wait(job.id, 120).result.images == 30
    served.client.delete("dataset", "moving")
    assert not first.exists() and stored(served) <= before


def test_the_reply_names_a_corrupt_image(served, tmp_path):
    toy.write_class_folders(tmp_path, *toy.stripes(8))
    (tmp_path / "down/broken.jpg").write_bytes(b"not a picture")
    summary = served.client.add("dataset", "mostly", tmp_path).summary
    assert summary["images"] == 8 and summary["skipped"][0]["name"] == "down/broken.jpg"


def test_refused_uploads_leave_nothing(served, tmp_path, toy_model):
    before = stored(served)
    (tmp_path / "noise").write_bytes(np.random.default_rng(0).bytes(5000))
    with pytest.raises(InputError, match="not a dataset"):
        served.client.add("dataset", "bad", tmp_path / "noise")
    config = shutil.copytree(toy_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_classes": 9, "label_names": []}))
    with pytest.raises(InputError, match=r"linear\.weight is \(4, 64\), not \(9, 64\)"):
        served.client.add("model", "bad", config.parent)
    assert not leftovers(served) and stored(served) <= before


def test_an_interrupted_upload_leaves_nothing(served):
    with served.silent_upload():
        eventually(lambda: leftovers(served))
    eventually(lambda: not leftovers(served))
    assert served.http.get("/v1/datasets/cut").status_code == 404


def test_the_operators_limits_give_clear_refusals(tmp_path, toy_model, toy_data):
    limits = {"max_upload_bytes": 1_500_000, "max_project_bytes": 1_800_000, "max_queued_jobs": 1, "hub_downloads": 0}
    with Stack(tmp_path, "embedded", upload_silence_seconds=1, **limits) as stack:
        stocked(stack.start("api"), toy_model, toy_data)
        chunked = stack.http.post("/v1/datasets?name=big", content=iter([bytes(1_600_000)]))
        assert chunked.status_code == 413 and "1,500,000 bytes" in chunked.text
        with pytest.raises(LimitError, match="may store 1,800,000 bytes"):
            stack.client.add("dataset", "more", toy.write_npz(tmp_path / "more.npz", seed=1))
        with pytest.raises(InputError, match="downloads no models"):
            stack.client.submit(JOB | {"model": "timm/resnet18"})
        assert "no worker is running" in stack.client.submit(JOB).notice
        full = stack.http.post("/v1/jobs", json=JOB)
        assert full.status_code == 429 and "Retry-After" in full.headers
        with stack.silent_upload() as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        assert not leftovers(stack)


def test_a_job_that_wants_absurd_memory_fails_alone(tmp_path, toy_model, toy_data):
    config = shutil.copytree(toy_model, tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("16, 16", "320, 320"))
    with Stack(tmp_path / "stack", "embedded") as stack:
        stocked(stack.start("api").start("worker", job_memory_bytes=2 * 2**30), toy_model, toy_data)
        stack.client.add("model", "huge", config.parent)
        greedy = {
            "model": "huge",
            "ignore_labels": True,
            "single_class": True,
            "budget": {"gradients": 8192},
            "recipe": "classic",
            "prior": "uniform",
            "tuning": {"batch_size": 8192},
        }
        jobs = [stack.client.submit(JOB | change) for change in (greedy, {})]
        assert "more memory" in stack.client.wait(jobs[0].id, 200).error.message
        assert stack.client.wait(jobs[1].id, 120).status == "succeeded"


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_a_damaged_upload_is_named_and_uploading_it_again_mends_it(served, tmp_path, toy_model, kind):
    source, before = tmp_path / "source", stored(served)
    if kind == "model":
        (shutil.copytree(toy_model, source) / "notes.txt").write_text("other bytes")
    else:
        source = toy.write_npz(tmp_path / "source.npz", 200, seed=7)
    served.client.add(kind, "fragile", source)
    (file,) = stored(served) - before
    whole = file.read_bytes()
    for damaged in (None, whole[:-9], whole[::-1]):
        file.write_bytes(damaged) if damaged else file.unlink()
        error = served.client.wait(served.client.submit(JOB | {kind: "fragile"}).id, 60).error
        assert error.kind == "could_not_run" and f"{kind} 'fragile' is missing or damaged" in error.message
        assert str(served.folder) not in error.message
    assert served.client.add(kind, "fragile", source).version == 1 and file.read_bytes() == whole
    assert served.client.wait(served.client.submit(JOB | {kind: "fragile"}).id, 60).status == "succeeded"
    served.client.delete(kind, "fragile")


def test_a_reused_name_keeps_its_earlier_version_until_an_admin_deletes_it(stack, tmp_path):
    token = stack.http.post("/v1/tokens", json={"name": "uploader", "role": "submit"}).json()["token"]
    submitter, files = Client(stack.url, token), [toy.write_npz(tmp_path / f"{n}.npz", n, seed=n) for n in (100, 200)]
    assert [submitter.add("dataset", "kept", file).version for file in (*files, files[1])] == [1, 2, 2]
    stack.client.add("dataset", "passing", toy.write_npz(tmp_path / "other.npz", 10))
    stack.client.delete("dataset", "passing")  # which frees all that has no name
    with pytest.raises(UapforgeError, match="role admin"):
        submitter.delete("dataset", "kept", 1)
    assert submitter.restore("dataset", "kept", 1).version == 3
    assert stack.client.wait(stack.client.submit(JOB | {"dataset": "kept"}).id, 120).result.images == 30
    with pytest.raises(ConflictError, match="means now"):
        stack.client.delete("dataset", "kept", 3)
    stack.client.delete("dataset", "kept", 2)
    assert [(asset.version, asset.summary["images"]) for asset in submitter.versions("dataset", "kept")] == [
        (3, 100),
        (1, 100),
    ]


def test_an_upload_that_reads_in_two_ways_is_refused_with_the_choices(served, tmp_path):
    for split, count in (("train", 12), ("test", 8)):
        toy.write_class_folders(tmp_path / "data" / split, *toy.stripes(count, seed=count))
    body = Path(shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")).read_bytes()
    (problem,) = served.http.post("/v1/datasets?name=two", content=body).json()["detail"]
    assert (problem["loc"], problem["choices"]) == (["query", "split"], ["test", "train", "all"])
    for split, images in (("test", 8), ("train", 12)):  # the same bytes are another dataset
        summary = served.http.post(f"/v1/datasets?name=two&split={split}", content=body).json()["summary"]
        assert (summary["images"], summary["classes"], summary["labels_from"]) == (images, 4, "folders:2")
    with pytest.raises(InputError, match="several splits"):
        served.client.add("dataset", "two", tmp_path / "data.zip")


def test_an_upload_says_whether_a_model_is_known_to_be_a_classifier(served, tmp_path, cnn):
    summary = served.client.add("model", "bare", toy.write_onnx(tmp_path / "bare", cnn)).summary
    assert (summary["outputs"], summary["classes"]) == (4, None) and "single_label" in summary["unconfirmed"]
    tags = served.client.add("model", "tags", toy.write_onnx(tmp_path / "tags", nn.Sequential(cnn, nn.Sigmoid())))
    assert (tags.summary["task"], tags.summary["unconfirmed"]) == ("multi_label", None)


def test_the_server_converts_a_checkpoint_but_runs_no_code(served, toy_model, tmp_path):
    def add(**options):
        (folder / "conversion.json").write_text(json.dumps(options | {"mean": "0.5", "std": "1/4", "input_size": "16"}))
        return served.client.add("model", "converted", folder)

    (folder := tmp_path / "upload").mkdir()
    torch.save({"state_dict": safetensors.torch.load_file(toy_model / "model.safetensors")}, folder / "last.ckpt")
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="none of your code"):
        add(arch=f"{tmp_path}/net.py:Net")
    assert add(arch="cifar_resnet20").summary["files"] == {"last.ckpt": sha256_of(folder / "last.ckpt")}
    jobs = [served.client.wait(served.client.submit(JOB | {"model": name}).id, 120) for name in ("toy", "converted")]
    assert jobs[0].result.fooling_rate == jobs[1].result.fooling_rate and not (tmp_path / "ran").exists()
