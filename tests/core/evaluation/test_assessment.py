"""Scores and diagnostics in set-ups that could read as robust."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import uapforge
from testbed import toy
from testbed.toy import Then
from uapforge.core.evaluation import diagnostics
from uapforge.core.evaluation.controls import beats_noise
from uapforge.core.threats.additive import Additive

IMAGES, LABELS = toy.stripes(600)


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


def test_twenty_images_give_a_wide_interval_that_says_so(attack):
    result = attack(images=IMAGES[:20], labels=LABELS[:20]).result
    assert result.ci95[1] - result.ci95[0] > 0.35 and result.has("few_images")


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
    ("rate", "descends", "doubted"), [(0.45, True, False), (0.45, False, True), (0.35, True, True)]
)
def test_matching_the_best_pattern_is_doubted_unless_the_optimizer_has_shown_that_it_works(
    attack, rate, descends, doubted
):
    result = attack(gradients=64).result
    controls = result.controls.model_copy(update={"images": 500, "delta": rate, "pattern": 0.45, "noise": 0.08})
    found = diagnostics.of_scores(result.model_copy(update={"controls": controls}), False, lambda: descends)
    assert any(each.code == "no_better_than_controls" for each in found) == doubted


@pytest.mark.parametrize(("rate", "images", "beats"), [(0.08, 1024, True), (0.08, 100, False), (0.045, 1024, False)])
def test_a_low_rate_is_told_from_noise_on_all_the_scored_images(rate, images, beats):
    """Noise fools 4% of 1,500. On the 300 of the controls, its interval would reach past 6.5%."""
    threat = Additive.within((3, 4, 4), "linf", 8 / 255, None)
    scorer = SimpleNamespace(
        threat=threat, task=SimpleNamespace(fooled=np.not_equal), answers=lambda rows, _: rows < 60
    )
    assert beats_noise(rate, images, scorer, np.arange(1500), np.zeros(1500, bool), seed=0) == beats
