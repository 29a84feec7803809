"""Set-ups that could read as robust."""

import copy
import re

import numpy as np
import pytest
import torch
from torch import nn

import uapforge
from testbed import toy
from uapforge.errors import InputError, SetupError

IMAGES, LABELS = toy.stripes(600)


class Then(nn.Module):
    def __init__(self, network, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def test_labels_in_another_order_fail_with_the_accuracy_and_the_mapping(attack):
    with pytest.raises(SetupError, match=r"gets \d.\d% of 128 clean images right.*count from 1"):
        attack(labels=(LABELS + 1) % 4)


def test_wrong_normalisation_fails_with_or_without_labels(attack):
    with pytest.raises(SetupError, match="mean and std"):
        attack(std=50)
    with pytest.raises(SetupError, match="mean and std"):
        attack(std=50, labels=None)


def test_inputs_on_too_large_a_scale_fail_without_labels(attack):
    with pytest.raises(SetupError, match="absurdly sure"):
        attack(std=0.25 / 255, labels=None, single_class=True)


def test_near_flat_outputs_without_labels_fail(attack, cnn):
    with pytest.raises(SetupError, match="near-flat"):
        attack(Then(cnn, after=lambda logits: logits / 1000), labels=None)


def test_images_of_one_class_pass_only_if_the_spec_says_so(attack):
    with pytest.raises(SetupError, match="single_class"):
        attack(images=IMAGES[LABELS == 2], labels=None)
    result = attack(images=IMAGES[LABELS == 2], labels=None, single_class=True).result
    assert result.clean_accuracy is None and result.fooling_rate > 0.3


def test_a_lesser_imbalance_without_labels_is_pointed_out(attack):
    assert attack(images=IMAGES[(LABELS == 2) | (np.arange(600) < 60)], labels=None).result.has("lopsided_answers")


def test_normalised_floats_are_refused_but_rounding_errors_are_not(attack):
    floats = toy.unit(IMAGES)
    with pytest.raises(InputError, match=r"span \[-1\.\d+, 1\.\d+\]"):
        attack(images=(floats - 0.5) / 0.25)
    floats[0, 0, 0, 0] = -3e-8
    assert attack(images=floats, gradients=16).result.images == 180


def test_a_model_that_ends_in_softmax_gets_as_strong_a_delta(attack, cnn):
    sure = Then(cnn, after=lambda logits: 4 * logits)
    plain, softened = (attack(model).result for model in (sure, Then(sure, after=lambda x: x.softmax(1))))
    assert softened.fooling_rate == pytest.approx(plain.fooling_rate, abs=0.03)


def test_a_sigmoid_head_is_read_as_a_probability(attack):
    model, data = toy.trained(lambda: toy.small_cnn(1), 2), toy.stripes(300, classes=2)
    plain, squashed = (attack(m, *data, xi="20/255").result for m in (model, Then(model, after=torch.sigmoid)))
    assert squashed.clean_accuracy == plain.clean_accuracy
    assert squashed.fooling_rate == pytest.approx(plain.fooling_rate, abs=0.1)


def test_a_module_in_training_mode_is_scored_in_eval_mode_and_left_alone(attack, cnn):
    training = copy.deepcopy(cnn).train()
    assert np.array_equal(attack(training).delta, attack(cnn).delta)
    assert training.training and all(p.requires_grad for p in training.parameters())
    assert all(torch.equal(value, cnn.state_dict()[key]) for key, value in training.state_dict().items())


@pytest.mark.parametrize(
    ("before", "kind"),
    [(lambda x: (x * 64).round() / 64, "all zero"), (torch.detach, "all zero"), (lambda x: x + (x * 0).sqrt(), "NaN")],
)
def test_dead_gradients_fail_in_preflight(attack, cnn, before, kind):
    with pytest.raises(SetupError, match=f"gradients .* are {kind}"):
        attack(Then(cnn, before))


def test_a_model_that_varies_is_named_with_its_own_flip_rate(attack, cnn):
    result = attack(Then(cnn, lambda x: x + torch.randn_like(x) / 3)).result
    assert result.has("model_varies") and result.controls.self_flip > 0


def test_clean_answers_are_not_reused_for_other_code_on_the_same_weights(attack, cnn):
    attack(Then(cnn), labels=None)
    swapped = attack(Then(cnn, after=lambda logits: logits.flip(1)), labels=None, xi="1/255").result
    assert swapped.fooling_rate < 0.2


def test_processing_before_the_model_is_applied_to_the_scored_images(attack, cnn):
    delta = attack().delta
    options = ({}, {"jpeg_quality": 90}, {"resize": 0.9}, {"bit_depth": 5})
    results = [
        uapforge.evaluate(cnn, IMAGES, delta, mean=0.5, std=0.25, task="single_label", processing=p) for p in options
    ]
    assert len({outcome.evidence.fooled for outcome in results}) == len(options)


def test_an_unreachable_target_ends_at_its_budget_with_its_true_rate(attack):
    result = attack(target=1, xi="1/255").result
    assert result.stop_reason == "budget" and result.targeted_success < 0.1 and result.has("target_not_reached")


def test_overlap_is_found_by_content_and_left_out(attack):
    fresh, _ = toy.stripes(100, seed=9)
    result = attack(eval_images=toy.unit(np.concatenate([IMAGES[:40], fresh]))).result
    assert result.images == 100 and result.has("overlap")
    with pytest.raises(SetupError, match="none is left"):
        attack(eval_images=IMAGES)


def test_twenty_images_give_a_wide_interval_that_says_so(attack):
    result = attack(images=IMAGES[:20], labels=LABELS[:20]).result
    assert result.ci95[1] - result.ci95[0] > 0.35 and result.has("few_images")


@pytest.mark.parametrize(
    ("delta", "message"),
    [
        (np.full((3, 8, 8), 0.03), r"\(3, 8, 8\).*\(3, 16, 16\)"),
        (np.full((3, 16, 16), 10.0), "divide 8-bit levels by 255"),
        (np.full((3, 16, 16), np.nan), "finite"),
        (np.full((3, 16, 16), 1e-4), "changes no 8-bit image"),
    ],
)
def test_a_delta_that_would_mislead_is_refused(attack, delta, message):
    with pytest.raises(InputError, match=message):
        attack(perturbation=delta)


def test_a_delta_of_another_size_is_resized_on_request(attack):
    assert attack(perturbation=np.full((8, 8, 3), 4 / 255), resize_perturbation=True).result.linf == 4 / 255


@pytest.mark.parametrize(
    ("code", "fields"),
    [
        ("prior_uninformative", {"prior": {"type": "entropy", "weight_cap": 1}}),
        ("sampling_collapsed", {"prior": {"type": "entropy", "topk_ratio": 0.01}}),
        ("no_better_than_controls", {"recipe": "classic", "gradients": 128}),
        (
            "still_improving",
            {
                "recipe": "classic",
                "stop_at": None,
                "gradients": 2048,
                "tuning": {"step_size": 0.04},
                "xi": "16/255",
                "prior": "uniform",
            },
        ),
    ],
)
def test_each_diagnostic_fires_on_its_cause(attack, code, fields):
    assert attack(**fields).result.has(code)


def test_a_rugged_model_shows_overfitting_and_too_large_a_step(attack):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 5, 2), nn.ReLU(), nn.Conv2d(32, 256, 6), nn.ReLU(), nn.Flatten(), nn.Linear(256, 8)
    )
    model = toy.rugged(model, model[-1])
    few = attack(model, IMAGES[:16], None, eval_images=IMAGES[100:], xi="1/255", gradients=2048).result
    wild = attack(model, labels=None, recipe="classic", stop_at=None, tuning={"step_size": 2, "batch_size": 8}).result
    assert few.has("overfitted") and wild.has("step_too_large")


def test_a_sound_job_has_no_diagnostics(attack):
    images, labels = toy.stripes(3000)
    assert attack(images=images, labels=labels, gradients=6144).result.diagnostics == []


def test_nan_gradients_of_some_images_leave_the_others_and_are_named(attack, cnn):
    def root_at_zero(x):  # for the brightest fifth or so
        bright = x.mean((1, 2, 3), keepdim=True) > 0.3
        return x + 0 * torch.where(bright, x * 0, x * 0 + 1).sqrt()

    sound, spoiled = attack().result, attack(Then(cnn, root_at_zero)).result
    assert spoiled.has("nan_gradients") and not sound.has("nan_gradients")
    assert spoiled.fooling_rate == pytest.approx(sound.fooling_rate, abs=0.06)


@pytest.mark.parametrize(
    ("order", "names", "expected"),
    [
        ([0, 1, 3, 2], None, r"another order than the model's classes: with the mapping 2 → 3 \(3\), 3 → 2"),
        ([0, 1, 3, 2], toy.CLASSES, r"alphabetical order: with the mapping 2 → 3 \(falling\), 3 → 2 \(rising\)"),
    ],
)
def test_labels_that_are_partly_in_another_order_are_named_with_the_mapping(attack, order, names, expected):
    result = attack(labels=np.array(order)[LABELS], class_names=names or (), gradients=32).result
    (diagnostic,) = (each for each in result.diagnostics if each.code == "low_accuracy")
    assert re.search(expected, diagnostic.message) and "label order" in diagnostic.remedy


def test_a_model_that_is_just_often_wrong_gets_no_mapping(attack):
    noisy = np.where(
        np.random.default_rng(0).random(600) < 0.65, np.random.default_rng(1).integers(4, size=600), LABELS
    )
    (diagnostic,) = (d for d in attack(labels=noisy, gradients=32).result.diagnostics if d.code == "low_accuracy")
    assert "mapping" not in diagnostic.message


def test_a_softmax_too_sure_to_have_gradients_is_named(attack, cnn):
    sure, plain = (attack(Then(cnn, after=lambda x, k=k: (k * x).softmax(1)), gradients=32).result for k in (15, 1))
    assert sure.has("saturated_outputs") and not plain.has("saturated_outputs")
