import hashlib
import json
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from testbed import toy
from testbed.stack import LONG_JOB, UAPFORGE, Stack, eventually
from tests.faults.harm import is_alive
from uapforge.client import Client
from uapforge.errors import InputError


@pytest.mark.parametrize("module", ["cli", "client", "api.app", "worker.app", "cli.remote_runner"])
def test_only_the_job_process_imports_torch(module):
    code = f"import sys, uapforge.{module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_run_leaves_the_same_files_here_and_through_a_server(cli, task, tmp_path, request):
    here = cli(f"run {task} --xi 8/255 --prior history --set prior.topk_ratio=0.5 --out here --json")
    request.getfixturevalue("remote")
    there = cli(f"run {task} --xi 8/255 --prior history --set prior.topk_ratio=0.5 --out there --json")
    assert here == json.loads((tmp_path / "here/result.json").read_text())
    assert here["fooling_rate"] == there["fooling_rate"] and there["provenance"]["spec"]["prior"]["topk_ratio"] == 0.5
    assert {file.name for file in tmp_path.glob("here/*")} == {file.name for file in tmp_path.glob("there/*")}
    assert (tmp_path / "here/perturbation.npy").read_bytes() == (tmp_path / "there/perturbation.npy").read_bytes()


def test_applied_images_fool_the_model_as_evaluate_says(cli, task, toy_model, tmp_path):
    cli(f"run {task} --out fit")
    toy.write_class_folders(tmp_path / "clean", *toy.stripes(60, seed=3))
    scored = cli(f"evaluate --model {toy_model} --dataset clean --perturbation fit/perturbation.npy --out fit --json")
    cli("apply clean --perturbation fit/perturbation.npy --out marked")
    clean, marked = (np.asarray(Image.open(tmp_path / top / "down/1.png"), int) for top in ("clean", "marked"))
    assert np.array_equal(marked - clean, np.rint(np.load("fit/perturbation.npy") * 255).transpose(1, 2, 0))
    assert scored["images"] == 60 and scored["fooling_rate"] > 0.2
    Image.new("RGB", (40, 30)).save(tmp_path / "clean/large.png")
    assert "(3, 30, 40)" in cli("apply clean --perturbation fit/perturbation.npy --out marked", code=2)
    cli(f"apply clean --perturbation fit/perturbation.npy --out marked --model {toy_model}")


def test_exit_codes_tell_bad_input_from_a_broken_set_up_from_no_server(cli, task, tmp_path, monkeypatch):
    cli(f"run {task} --out out")
    assert '"10/255"' in cli(f"run {task} --xi 10 --out out", code=2)
    assert "neither a file" in cli(f"run {task} --dataset missing.npz --out out", code=2)
    images, labels = toy.stripes(200)
    np.savez("shifted.npz", images=images, labels=(labels + 1) % 4)
    cli(f"run {task} --out spoilt")
    (tmp_path / "spoilt/perturbation.npy").write_text("not a δ")
    cli(f"run {task} --set start_from=spoilt/perturbation.npy --out spoilt", code=2)
    assert not (tmp_path / "spoilt/result.json").exists()
    assert "count from 1" in cli(f"run {task} --dataset shifted.npz --out out", code=3)
    assert not list(tmp_path.glob("out/*"))  # nothing is left to be read as this run's result
    assert "uapforge serve" in cli("jobs list", code=4)


def test_a_checkpoint_is_converted_on_the_client(cli, remote, toy_model):
    weights = safetensors.torch.load_file(toy_model / "model.safetensors")
    torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, "last.ckpt")
    assert "--mean" in cli("models add trained last.ckpt --arch cifar_resnet20", code=2)
    added = cli(
        "models add trained last.ckpt --arch cifar_resnet20 --mean 0.5 --std .25,.25,.25 --input-size 16 --json"
    )
    assert added["summary"]["input_size"] == [3, 16, 16]
    results = [
        cli(f"run --model {name} --dataset stripes --budget-gradients 64 --out out --json")
        for name in ("toy", "trained")
    ]
    assert results[0]["provenance"]["hashes"]["delta"] == results[1]["provenance"]["hashes"]["delta"]


def test_ctrl_c_leaves_the_job_running_and_says_how_to_return(cli, remote):
    job = remote.client.submit(LONG_JOB)
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    command = [*UAPFORGE, "jobs", "watch", job.id]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as watcher:
        next(line for line in watcher.stderr if "fitting" in line)
        eventually(lambda: remote.client.job(job.id).progress.step)
        watcher.send_signal(signal.SIGINT)
        assert f"uapforge jobs watch {job.id}" in watcher.stderr.read()
    assert cli(f"jobs show {job.id} --json")["status"] == "running"
    cli(f"jobs cancel {job.id}")
    assert cli(f"jobs download {job.id} --out out --json") == [
        "out/curve.csv",
        "out/origin.json",
        "out/perturbation.npy",
    ]
    assert "cancelled" in cli(f"jobs watch {job.id}", code=3)
    assert job.id in cli("jobs list --status cancelled")


def test_a_sweep_reports_mean_spread_and_the_bound_that_fools_half(cli, task):
    grid = cli(f"sweep {task} --grid prior=uniform,entropy --grid topk_ratio=0.5 --seeds 2 --out out --json")
    for cell in grid["cells"]:
        assert cell["mean"] == pytest.approx(np.mean(cell["rates"]))
        assert cell["spread"] == pytest.approx(np.std(cell["rates"], ddof=1)) and len(cell["curve"]) == 8
    assert [cell["values"]["prior"] for cell in grid["cells"]] == ["uniform", "entropy"]
    curve = cli(f"sweep {task} --robustness --xi 1/255 --xi 16/255 --xi 24/255 --seeds 1 --out out --json")
    assert curve["xi_for_half"] == 16 / 255


def test_the_gate_exits_by_its_verdict(cli, toy_model, toy_data, tmp_path):
    def gate(limits, more="", code=0):
        (tmp_path / "policy.yaml").write_text(f"seeds: 1\nspec: {{budget: {{gradients: 1024}}}}\n{limits}")
        return cli(f"gate --policy policy.yaml --model {toy_model} --dataset {toy_data} --out out {more}", code)

    gate("max_fooling_rate: 0.1", code=1)
    assert "<failure" in (tmp_path / "out/gate.xml").read_text()
    assert "no number" in gate("max_fooling_rate:\nmin_clean_accuracy: 0.1", code=2)
    assert "twice" in gate("max_fooling_rate: 0.1\nmax_fooling_rate: 1", code=2)
    np.savez("grey.npz", images=np.full((30, 16, 16), 100) + np.arange(30)[:, None, None])
    gate("max_fooling_rate: 0.99", "--dataset grey.npz", code=3)
    assert json.loads((tmp_path / "out/gate.json").read_text())["verdict"] == "inconclusive"


def test_a_gate_that_fails_at_once_leaves_no_older_runs_beside_its_own(cli, toy_model, toy_data, tmp_path):
    (tmp_path / "out/model-seed1").mkdir(parents=True)
    (tmp_path / "out/model-seed1/result.json").write_text("{}")
    (tmp_path / "policy.yaml").write_text("max_fooling_rate: 0.05")
    cli(f"gate --policy policy.yaml --model {toy_model} --dataset {toy_data} --out out", code=1)
    assert {file.parent.name for file in tmp_path.glob("out/*/result.json")} == {"model-brief", "model-seed0"}
    result = json.loads((tmp_path / "out/model-seed0/result.json").read_text())
    assert (result["images"], result["cost"]["gradient_images"]) == (100, 256)


def test_a_server_gives_a_reused_job_all_that_the_first_one_left(cli, task, remote, tmp_path):
    first, second = (cli(f"run {task} --set reuse=true --seed 77 --out {out} --json") for out in "ab")
    assert second["provenance"].pop("reused") and not first["provenance"].pop("reused") and first == second
    for name in ("perturbation.npy", "curve.csv", "evidence.json", "origin.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_the_gate_tells_a_weaker_model_from_its_baseline_and_from_earlier_runs(cli, cnn, tmp_path, short_default):
    toy.write_onnx(tmp_path / "weaker", cnn)
    toy.write_onnx(tmp_path / "steadier", toy.trained(toy.small_cnn, seed=1, steps=400))
    toy.write_npz(tmp_path / "data.npz", 3000)
    (tmp_path / "policy.yaml").write_text("spec: {xi: 4/255}\nmax_regression: 0")
    gate = "gate --policy policy.yaml --dataset data.npz --json"
    (better,) = cli(f"{gate} --model steadier --baseline weaker --out first")["checks"]
    earlier = " ".join(f"--baseline-job first/model-seed{seed}" for seed in range(3))
    (worse,) = cli(f"{gate} --model weaker {earlier} --out second", code=1)["checks"]
    rates = [json.loads(file.read_text())["fooling_rate"] for file in sorted(tmp_path.glob("first/*seed?/result.json"))]
    assert worse["value"] == pytest.approx(np.mean(rates[:3]) - np.mean(rates[3:])) == -better["value"]
    assert worse["value"] > 0.05


def test_the_homes_token_is_private_and_goes_only_to_its_own_running_server(tmp_path, monkeypatch):
    with Stack(tmp_path, "embedded", token="") as stack:
        stack.start("serve")
        monkeypatch.setenv("UAPFORGE_HOME", str(stack.settings["home"]))
        assert (stack.settings["home"] / "token").stat().st_mode & 0o777 == 0o600
        eventually(Client().workers)
        with pytest.raises(InputError, match="set UAPFORGE_TOKEN"):
            Client(f"http://127.0.0.1:{stack.port + 1}")
        family = stack.family("serve")
        stack.kill("serve")
        with pytest.raises(InputError, match="set UAPFORGE_TOKEN"):
            Client(stack.url)
        eventually(lambda: not any(map(is_alive, family)))


def test_a_split_is_chosen_by_an_option_here_and_through_a_server(cli, toy_model, request):
    (train, train_labels), (test, test_labels) = toy.stripes(90), toy.stripes(40, seed=1)
    np.savez("keras.npz", x_train=train, y_train=train_labels, x_test=test, y_test=test_labels)
    run = f"run --model {toy_model} --dataset keras.npz --budget-gradients 32 --out out"
    assert "(--split) to one of: 'test', 'train', 'all'" in cli(run, code=2)
    here = cli(f"{run} --split train --eval-split test --json")
    request.getfixturevalue("remote")
    there = cli(f"{run} --split train --eval-split test --json")
    assert here["images"] == 40 and here["provenance"]["hashes"]["delta"] == there["provenance"]["hashes"]["delta"]
    assert "not used: the split train" in cli("datasets add keras keras.npz --split test")


def test_a_deltas_origin_goes_with_its_file_to_a_server(cli, task, toy_model, toy_data, request):
    cli(f"run {task} --out fit")
    request.getfixturevalue("remote")
    score = f"evaluate --model {toy_model} --dataset {toy_data} --perturbation fit/perturbation.npy --out out"
    assert "including some that it was fitted on" in cli(score)
    held_out = cli(f"{score} --set held_out_only=true --set split_seed=1 --json")
    assert (held_out["scored_on"], held_out["images"]) == ("held_out", 180)


def test_processing_is_named_wherever_the_rate_is(cli, remote):
    printed = cli("run --model toy --dataset stripes --budget-gradients 32 --set processing.bit_depth=7 --out out")
    (job,) = cli("jobs list --limit 1 --json")
    reports = [remote.client.download(job["id"], "report", format).decode() for format in ("html", "md", "junit")]
    for text in (printed.splitlines()[0], cli("jobs list --limit 1"), job["processing"], *reports):
        assert "after reducing to 7 bits" in text


def test_the_list_and_the_report_show_the_hash_of_the_file_that_is_shipped(cli, remote, toy_model, tmp_path):
    torch.save(safetensors.torch.load_file(toy_model / "model.safetensors"), "shipped.pth")
    sha256 = hashlib.sha256((tmp_path / "shipped.pth").read_bytes()).hexdigest()
    cli("models add shipped shipped.pth --arch cifar_resnet20 --mean 0.5 --std 1/4 --input-size 16")
    cli("run --model shipped --dataset stripes --budget-gradients 32 --out out")
    assert f"{sha256[:12]} (shipped.pth)" in cli("models list") and sha256 in (tmp_path / "out/report.html").read_text()


def test_apply_names_every_file_that_it_does_not_write(cli, tmp_path):
    toy.write_class_folders(tmp_path / "clean", *toy.stripes(4))
    (tmp_path / "clean/down/1.png").rename(tmp_path / "clean/down/no-suffix")
    (tmp_path / "clean/scan.dcm").write_bytes(b"DICM")
    np.save("delta.npy", np.full((3, 16, 16), 0.02))
    done = cli("apply clean --perturbation delta.npy --out marked --json")
    assert done["written"] == 4 and [entry["name"] for entry in done["skipped"]] == ["scan.dcm"]


def test_apply_takes_a_datasets_file(cli, tmp_path):
    images, labels = toy.stripes(8)
    np.savez("both.npz", x_train=images[:3], y_train=labels[:3], x_test=images[3:], y_test=labels[3:])
    np.save("delta.npy", np.full((3, 16, 16), 5 / 255))
    assert "--split" in cli("apply both.npz --perturbation delta.npy --out marked", code=2)
    assert cli("apply both.npz --split test --perturbation delta.npy --out marked --json")["written"] == 5
    assert np.array_equal(Image.open(tmp_path / f"marked/{labels[4]}/1.png"), images[4] + 5)


def test_a_short_id_serves_in_commands_and_specs_and_a_list_says_which_job_is_which(cli, remote):
    cli("run --model toy --dataset stripes --norm l2 --xi 0.2 --budget-gradients 32 --out out")
    (job,) = cli("jobs list --limit 1 --json")
    assert job["created_at"][:4] in (listed := cli(f"jobs list --search {job['id'][:8]}")) and "at L2 0.2" in listed
    assert cli(f"jobs show {job['id'][:8].upper()} --json")["id"] == job["id"]
    scored = cli(f"evaluate --model toy --dataset stripes --perturbation {job['id'][:8]} --out out --json")
    assert scored["l2"] == pytest.approx(remote.client.job(job["id"]).result.l2) and scored["perturbation"]["finished"]


def test_the_version_a_missing_url_and_a_mangled_token_are_told_plainly(cli, monkeypatch):
    assert cli("--version").startswith("uapforge 0.")
    assert "give --url" in cli("run --model theirs --dataset theirs --out out", code=2)
    monkeypatch.setenv("UAPFORGE_TOKEN", "“token”")
    assert "copy it again" in cli("jobs list --url http://127.0.0.1:1", code=2)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "give --url" in cli("run --model theirs --dataset theirs --out out", code=4)


@pytest.mark.parametrize("choice", ["", "--labels-from folders:1"])
def test_apply_never_writes_among_the_originals(cli, tmp_path, choice):
    toy.write_class_folders(tmp_path / "clean", *toy.stripes(4))
    np.save("delta.npy", np.full((3, 16, 16), 0.02))
    assert "among the originals" in cli(f"apply clean {choice} --perturbation delta.npy --out clean", code=2)
