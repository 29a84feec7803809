"""Set-ups that could read as robust are refused."""

import pytest

from testbed import toy
from testbed.toy import Then
from uapforge.errors import SetupError

IMAGES, LABELS = toy.stripes(600)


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
