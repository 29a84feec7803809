import re

import numpy as np
import pytest
import torch

from testbed import toy
from testbed.toy import Then
from tests.core.strategies import randn
from uapforge.core.tasks.single_label.losses import LOSSES, ClassGoal

IMAGES, LABELS = toy.stripes(600)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("classes", [2, 10])
def test_descending_a_loss_moves_toward_the_goal(name, target, classes):
    clean = randn(0, 50, classes)
    clean[:, 0] += 6
    goal, logits = ClassGoal(target, 3.0), (clean + randn(1, 50, classes) / 10).requires_grad_()
    (gradient,) = torch.autograd.grad(LOSSES[name](logits, clean, goal).sum(), logits)
    assert goal.margins(logits - gradient, clean).mean() < goal.margins(logits, clean).mean()


def test_a_lesser_imbalance_without_labels_is_pointed_out(attack):
    assert attack(images=IMAGES[(LABELS == 2) | (np.arange(600) < 60)], labels=None).result.has("lopsided_answers")


def test_a_model_that_ends_in_softmax_gets_as_strong_a_delta(attack, cnn):
    sure = Then(cnn, after=lambda logits: 4 * logits)
    plain, softened = (attack(model).result for model in (sure, Then(sure, after=lambda x: x.softmax(1))))
    assert softened.fooling_rate == pytest.approx(plain.fooling_rate, abs=0.03)


def test_a_sigmoid_head_is_read_as_a_probability(attack):
    model, data = toy.trained(lambda: toy.small_cnn(1), 2), toy.stripes(300, classes=2)
    plain, squashed = (attack(m, *data, xi="20/255").result for m in (model, Then(model, after=torch.sigmoid)))
    assert squashed.clean_accuracy == plain.clean_accuracy
    assert squashed.fooling_rate == pytest.approx(plain.fooling_rate, abs=0.1)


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
