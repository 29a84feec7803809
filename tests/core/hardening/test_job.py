"""Hardening on the toy task, from Python."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import uapforge
from testbed import toy
from uapforge.core.callbacks import ProgressCallbacks
from uapforge.core.hardening import faults, job, training
from uapforge.core.inputs import Inputs
from uapforge.errors import InputError, SetupError
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

pytestmark = pytest.mark.usefixtures("brief_default")
IMAGES, LABELS = toy.stripes(1000, contrast=(10, 16))
OPTIONS = {"mean": 0.5, "std": 0.25, "task": "single_label", "xi": "6/255", "budget": {"gradients": 9600}}
SHORT = {"budget": {"gradients": 96}}


def harden(model, labels=LABELS, **options):
    return uapforge.harden(model, IMAGES, labels, **OPTIONS | options)


def codes(found):
    return [fault.code for fault in found]


@pytest.fixture(scope="module")
def hardened(cnn, brief_default):
    weights = copy.deepcopy((model := toy.brittle(cnn)).state_dict())
    outcome = harden(model)
    assert all(torch.equal(weights[key], tensor) for key, tensor in model.state_dict().items())
    return outcome


def test_the_weights_load_strictly_and_resist_a_fresh_attack_on_other_images(hardened, attack):
    result, own = hardened.result, toy.small_cnn().eval()
    own.load_state_dict(hardened.state_dict(), strict=True)
    assert result.hardened and result.after.fooling_rate < result.before.fooling_rate - 0.2
    images, labels = toy.stripes(1000, seed=5, contrast=(10, 16))
    fresh = attack(own, images, labels, 4096, xi="6/255").result
    assert fresh.fooling_rate == pytest.approx(result.after.fooling_rate, abs=0.1)
    assert fresh.clean_accuracy == pytest.approx(result.after.clean_accuracy, abs=0.05)


def test_both_attacks_are_the_default_one_with_seeds_of_their_own(hardened):
    result = hardened.result
    specs = [each.provenance.spec for each in (result.before, result.after)]
    assert len({result.spec["seed"], *(spec["seed"] for spec in specs)}) == 3
    assert all(spec["recipe"] == "auto" and not any(spec["budget"].values()) for spec in specs)
    assert result.before.per_image and result.after.per_image.fooling_rate >= result.after.fooling_rate
    assert hardened.curve[-1].gradient_images == result.plan["gradients"] == 9600


def test_training_sees_every_image_but_the_scored_ones(cnn, monkeypatch):
    drawn, scored = set(), []
    draw, per_image = training.Training.draw, job._with_per_image
    monkeypatch.setattr(training.Training, "draw", lambda *a: drawn.update((s := draw(*a)).rows) or s)
    monkeypatch.setattr(job, "_with_per_image", lambda *a: scored.append(a[-1]) or per_image(*a))
    result = harden(cnn, budget={"gradients": 3200}).result
    assert result.before.provenance.hashes["scored"] == result.after.provenance.hashes["scored"] == scored[0].sha256
    assert not drawn & set(scored[0].rows) and len(drawn) > 650


def test_a_loss_of_accuracy_or_of_answers_is_a_fault(cnn):
    fields = {"xi": "40/255", "budget": {"gradients": 1600}, "learning_rate": 0.03}
    fields |= {"max_accuracy_loss": 0.005, "max_changed_answers": 0.005}
    result, unlabelled = harden(cnn, **fields).result, harden(cnn, None, **fields).result
    assert codes(result.faults)[0] == "accuracy_fell" and not result.hardened
    assert codes(unlabelled.faults)[0] == "answers_changed"
    assert unlabelled.changed_answers == pytest.approx(result.before.clean_accuracy - result.after.clean_accuracy)


def test_a_higher_clean_weight_keeps_more_answers(cnn):
    fields = {"xi": "40/255", "budget": {"gradients": 1600}, "learning_rate": 0.03}
    low, high = (harden(cnn, clean_weight=weight, **fields).result.changed_answers for weight in (0, 20))
    assert high < low / 2


def test_a_copy_that_has_learnt_nothing_is_not_called_hardened(cnn):
    assert codes(harden(toy.brittle(cnn), learning_rate=1e-9, **SHORT).result.faults) == ["no_gain"]


def tampering(monkeypatch, change):
    saved = job._saved_and_loaded
    monkeypatch.setattr(job, "_saved_and_loaded", lambda original, weights: change(*saved(original, weights)))


def test_a_collapsed_copy_fails_the_job(cnn, monkeypatch):
    def constant(model, files):
        model.reference.network[-1].weight.zero_()
        return model, files

    tampering(monkeypatch, constant)
    with pytest.raises(SetupError, match="collapsed in training"):
        harden(cnn, **SHORT)


def test_a_copy_whose_gradients_are_only_hidden_is_not_called_hardened(cnn, monkeypatch):
    def masked(model, files):
        model.reference.network = toy.Then(model.reference.network, lambda x: x.detach())
        return replace(model, derived={}), files

    tampering(monkeypatch, masked)
    assert "masked_gradients" in codes(harden(cnn, **SHORT).result.faults)


def test_an_attack_that_the_old_delta_beats_is_not_believed(hardened):
    before, after = hardened.result.before, hardened.result.after
    assert not list(faults.of_attacks(before, after, after.fooling_rate))
    assert codes(faults.of_attacks(before, after, after.ci95[1] + 0.01)) == ["masked_gradients"]
    assert codes(faults.of_attacks(before, after, before.fooling_rate)) == ["masked_gradients", "no_gain"]


@pytest.mark.parametrize("threat", [{"norm": "l2", "xi": 0.5}, {"processing": {"bit_depth": 3}}], ids=str)
def test_the_threat_shapes_the_training_and_both_attacks(cnn, threat):
    outcome, plain = harden(cnn, **SHORT | threat), harden(cnn, **SHORT)
    assert outcome.files != plain.files
    assert all(outcome.result.after.provenance.spec[key] == outcome.result.spec[key] for key in threat)


def test_a_wrapped_module_gets_its_own_names_back(cnn):
    model = nn.DataParallel(copy.deepcopy(cnn))
    model.load_state_dict(harden(model, **SHORT).state_dict(), strict=True)
    assert not torch.equal(model.module[0].weight, cnn[0].weight)


def test_what_cannot_be_trained_is_refused_with_what_to_send(cnn, tmp_path):
    with pytest.raises(InputError, match="Send the checkpoint"):
        uapforge.harden(toy.write_onnx(tmp_path / "onnx", cnn), IMAGES, LABELS)
    with pytest.raises(InputError, match="no PyTorch weights"):
        harden(lambda images: cnn(images))
    with pytest.raises(SetupError, match="give a step on the input as processing"):
        harden(toy.Then(cnn, lambda x: (x * 8).round() / 8))
    with pytest.raises(InputError, match="takes no target"):
        harden(cnn, target=1)
    with pytest.raises(InputError, match="remove harden"):
        uapforge.attack(cnn, IMAGES, LABELS, harden={})


def test_a_hugging_face_model_comes_back_as_one(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    network = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, num_labels=4, **sizes)
    )
    toy.rugged(toy.Then(network, after=lambda output: output.logits), network.classifier)
    network.save_pretrained(tmp_path / "old")
    transformers.ViTImageProcessor(size=16, image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(
        tmp_path / "old"
    )
    uapforge.harden(tmp_path / "old", IMAGES[:200], **SHORT).save(tmp_path / "new")
    old, new = (safetensors.torch.load_file(tmp_path / each / "model.safetensors") for each in ("old", "new"))
    assert old.keys() == new.keys() and not all(torch.equal(old[key], new[key]) for key in old)
    _, loading = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "new", output_loading_info=True
    )
    assert not any(loading.values())


def test_photos_are_trained_on_as_crops(many_classes):
    network, _, _ = many_classes
    images, _ = toy.stripes(40, shape=(144, 160))
    options = OPTIONS | {"budget": {"gradients": 32}, "single_class": True}
    assert uapforge.harden(network, images, **options).result.plan["crop"] == 128


class Recorder(ProgressCallbacks):
    def __init__(self):
        super().__init__()
        self.seen, self.checkpoints = [], {}

    def show(self, progress, point, delta):
        self.seen.append(progress)

    def resumable(self, step, checkpoint):
        if (
            sum(each.phase == self.progress.phase for each in self.seen) > 4
            and self.progress.phase not in self.checkpoints
        ):
            self.checkpoints[self.progress.phase] = checkpoint()


def test_a_job_resumes_in_any_stage_to_the_same_files(toy_model, toy_data):
    spec = JobSpec(model="toy", dataset="stripes", harden={}, budget={"gradients": 256}, max_scored=60)
    paths, cache = {"toy": toy_model, "stripes": toy_data}, Settings().cache()

    def run(checkpoint=None):
        inputs = Inputs().load_missing(spec.references(), lambda kind, name: paths[name], cache)
        recorder = Recorder()
        return job.run_hardening(spec, lambda: inputs, cache, torch.device("cpu"), recorder, checkpoint), recorder

    whole, recorder = run()
    fractions = [progress.fraction for progress in recorder.seen]
    assert fractions == sorted(fractions) and {p.phase for p in recorder.seen if p.eta_seconds} == {
        *recorder.checkpoints
    }
    assert list(recorder.checkpoints) == ["before", "training", "after"]
    for stage, checkpoint in recorder.checkpoints.items():
        resumed, again = run(checkpoint)
        assert again.seen[1].phase == stage and resumed.files == whole.files
        assert resumed.result.after.provenance.hashes == whole.result.after.provenance.hashes
        assert np.array_equal([p.loss for p in resumed.curve], [p.loss for p in whole.curve])
    original = safetensors.torch.load_file(toy_model / "model.safetensors")
    assert safetensors.torch.load(whole.files["model.safetensors"]).keys() == original.keys()
    assert json.loads(whole.files["config.json"]) == json.loads((toy_model / "config.json").read_bytes())
