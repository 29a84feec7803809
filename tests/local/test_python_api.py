import copy

import numpy as np
import pytest
import torch

from testbed import toy
from uapforge.errors import InputError

IMAGES, LABELS = toy.stripes(600)


@pytest.mark.parametrize("fields", [{"mean": 0.4}, {"std": [0.25, 0.25]}, {"input_size": (3, 32, 32)}])
def test_preprocessing_that_contradicts_a_model_folder_is_refused(attack, toy_model, fields):
    with pytest.raises(InputError, match=f"has its own {next(iter(fields))}"):
        attack(toy_model, **fields)


def test_class_names_that_contradict_a_model_folder_are_refused(attack, toy_model):
    with pytest.raises(InputError, match="names its classes otherwise"):
        attack(toy_model, class_names=toy.CLASSES[::-1])
    assert attack(toy_model, gradients=32, class_names=[name.upper() for name in toy.CLASSES]).delta.any()


def test_tensors_datasets_and_loaders_give_the_same_delta(attack):
    images, labels = toy.stripes(600)
    dataset = torch.utils.data.TensorDataset(toy.unit(images), torch.from_numpy(labels))
    sources = (dataset, torch.utils.data.DataLoader(dataset, 64, shuffle=True))
    expected = attack(gradients=128)
    for source in sources:
        outcome = attack(images=source, labels=None, gradients=128)
        assert np.array_equal(outcome.delta, expected.delta)
        assert outcome.result.clean_accuracy == expected.result.clean_accuracy


def test_normalised_floats_are_refused_but_rounding_errors_are_not(attack):
    floats = toy.unit(IMAGES)
    with pytest.raises(InputError, match=r"span \[-1\.\d+, 1\.\d+\]"):
        attack(images=(floats - 0.5) / 0.25)
    floats[0, 0, 0, 0] = -3e-8
    assert attack(images=floats, gradients=16).result.images == 180


def test_a_module_in_training_mode_is_scored_in_eval_mode_and_left_alone(attack, cnn):
    training = copy.deepcopy(cnn).train()
    assert np.array_equal(attack(training).delta, attack(cnn).delta)
    assert training.training and all(p.requires_grad for p in training.parameters())
    assert all(torch.equal(value, cnn.state_dict()[key]) for key, value in training.state_dict().items())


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
