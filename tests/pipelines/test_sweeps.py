"""A sweep says what it scored, run in this process on real jobs."""

import numpy as np
import pytest

from testbed import toy
from uapforge.cli.local_runner import Local
from uapforge.errors import InputError
from uapforge.pipelines.sweeps import SweepSpec
from uapforge.report import texts


@pytest.fixture(scope="module")
def swept(tmp_path_factory, cnn, toy_data):
    model = toy.write_onnx(tmp_path_factory.mktemp("sweeps") / "model", cnn, task="single_label")

    def run(spec, **request):
        usual = {"model": str(model), "dataset": str(toy_data), "budget": {"gradients": 512}}
        sweep, page = Local().sweep(SweepSpec(spec=usual | spec, seeds=[0], **request))
        assert sweep.status == "succeeded", sweep.cells[0].errors
        return sweep, texts.sweep_finding(sweep), page.decode()

    run.model = str(model)
    return run


@pytest.fixture
def delta(tmp_path):
    np.save(tmp_path / "delta.npy", np.full((3, 16, 16), 0.02))
    return str(tmp_path / "delta.npy")


@pytest.mark.parametrize(
    "request_",
    [
        {"form": "robustness", "xis": ["1/255", "16/255"]},
        {"grid": {"xi": ["1/255", "16/255"]}},
        {"grid": {"prior.type": ["uniform", "entropy"]}},
        {"form": "transfer", "models": ["one", "other"]},
    ],
)
def test_what_cannot_change_a_stored_delta_is_not_swept(swept, delta, request_):
    with pytest.raises(InputError, match="scored as it is"):
        swept({"perturbation": delta}, **request_)


def test_a_sweep_of_a_stored_or_data_free_delta_says_what_was_scored(swept, delta):
    _, finding, page = swept({"perturbation": delta}, grid={"processing.bit_depth": [6, 7]})
    assert "not known to be held out" in finding and "not measured" in page
    assert "not reached" not in page and "eld-out" not in page
    sweep, finding, _ = swept({"data_free": True, "dataset": None})
    assert sweep.cells[0].scored_on == "synthetic" and "Scored on synthetic images" in finding


def test_a_sweep_shows_diagnostics_and_targeted_success(swept):
    sweep, finding, page = swept({"xi": "1/255"}, grid={"target": [0, 1]})
    assert all(cell.targeted_success < 0.2 and "target_not_reached" in cell.diagnostics for cell in sweep.cells)
    assert finding.startswith("The most sent to a target") and "target_not_reached" in finding
    assert "Sent to the target" in page and "TO THE TARGET" in texts.sweep_rows(sweep)[0]


def test_a_transfer_sweep_leaves_out_what_both_datasets_have(swept, tmp_path, cnn):
    (shared, _), (fresh, _) = toy.stripes(600), toy.stripes(100, seed=8)
    np.savez(tmp_path / "eval.npz", images=np.concatenate([shared[:300], fresh]))
    twin = str(toy.write_onnx(tmp_path / "twin", cnn, task="single_label"))
    sweep, *_ = swept({"eval_dataset": str(tmp_path / "eval.npz")}, form="transfer", models=[swept.model, twin])
    assert len({(cell.mean, cell.scored_on) for cell in sweep.cells}) == 1 and sweep.cells[1].scored_on == "held_out"


def test_a_two_class_model_that_gives_one_answer_under_delta_is_not_robust(swept, tmp_path):
    images, labels = toy.stripes(600, classes=2)
    np.savez(tmp_path / "two.npz", images=images, labels=labels)
    model = toy.write_onnx(tmp_path / "two", toy.trained(lambda: toy.small_cnn(2), 2))
    spec = {"model": str(model), "dataset": str(tmp_path / "two.npz")}
    sweep, finding, _ = swept(spec, form="robustness", xis=["1/255", "9/255"])
    assert 0.25 < sweep.cells[1].mean < 0.5 and sweep.xi_for_half == 9 / 255 and "ceiling for 2 classes" in finding
