import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from testbed import toy

CIRCLE = "--set patch.size=8 --set patch.shape=circle --budget-gradients 64"


@pytest.fixture(params=["here", "on a server"])
def job(request, toy_model, toy_data):
    if request.param == "on a server":
        request.getfixturevalue("remote")
    return f"--model {toy_model} --dataset {toy_data} --set max_scored=60"


def test_a_patch_is_fitted_downloaded_scored_and_applied(cli, job):
    fitted = cli(f"run {job} {CIRCLE} --target down --out fitted --json")
    delta, picture = np.load("fitted/perturbation.npy"), np.asarray(Image.open("fitted/perturbation.png"))
    assert (picture[..., :3].transpose(2, 0, 1) == (delta * 255).round()).all()
    assert (picture[0, 0, 3], picture[4, 4, 3]) == (0, 255)
    assert "not a test in print" in Path("fitted/report.html").read_text()

    shutil.copy("fitted/perturbation.png", "sticker.png")
    for file, scored_on in (("fitted/perturbation.npy", "held_out"), ("sticker.png", "dataset")):
        scored = cli(f"evaluate {job} --perturbation {file} --set held_out_only=true --out scored --json")
        assert (scored["fooling_rate"], scored["scored_on"]) == (fitted["fooling_rate"], scored_on)

    Path("photos").mkdir()
    Image.new("RGB", (40, 30)).save("photos/black.png")
    cli("apply photos --perturbation sticker.png --set patch.place=[1,1,1,1] --out pasted")
    pasted = np.asarray(Image.open("pasted/black.png"))
    assert (pasted[-8:, -8:] == picture[..., :3] * (picture[..., 3:] > 0)).all() and not pasted[:-8].any()


def test_a_sweep_gives_success_against_size(cli, job):
    sweep = cli(
        f"sweep {job} --robustness --patch-size 12 --patch-size 1 --seeds 1 --budget-gradients 64 --out s --json"
    )
    assert [cell["values"] for cell in sweep["cells"]] == [{"patch.size": 1}, {"patch.size": 12}]
    assert sweep["size_for_half"] == 12 and "smallest patch tried" in Path("s/report.html").read_text()


@pytest.mark.parametrize(
    ("spec", "subject"),
    [
        ({"patch": {"size": 12}}, "under a simulated 12-px square patch"),
        ({"task": "embedding"}, "among 100 images at L∞"),
    ],
)
def test_a_gate_fails_a_model_and_names_the_threat(cli, cnn, tmp_path, toy_data, spec, subject):
    model = toy.write_onnx(tmp_path / "model", cnn, task=spec.get("task"))
    Path("policy.json").write_text(json.dumps({"spec": spec | {"dataset": str(toy_data)}, "max_fooling_rate": 0.2}))
    assert subject in cli(f"gate --policy policy.json --model {model} --out gate", code=1)


def test_a_run_removes_an_earlier_jobs_patch_but_not_a_picture_of_the_users(cli, toy_model, toy_data):
    job = f"run --model {toy_model} --dataset {toy_data} --set max_scored=60 --out out"
    cli(f"{job} {CIRCLE}")
    cli(f"{job} --budget-gradients 64")
    picture = Path("out/perturbation.png")
    assert not picture.exists()
    Image.new("RGB", (8, 8)).save(picture)
    cli(f"{job} --budget-gradients 64")
    assert picture.exists()
