import pytest
import torch

import uapforge
from testbed import toy


@pytest.fixture(scope="session")
def attack(cnn):
    """`uapforge.attack` on the toy task, with any part replaced."""
    usual_images, usual_labels = toy.stripes(600)

    def run(model=cnn, images=usual_images, labels=usual_labels, gradients=768, **fields):
        return uapforge.attack(
            model,
            images,
            labels,
            **{"mean": 0.5, "std": 0.25, "task": "single_label", "budget": {"gradients": gradients}} | fields,
        )

    return run


@pytest.fixture(scope="session")
def many_classes():
    """A model, large images and no labels: a job that takes the cosine loss."""
    images, _ = toy.stripes(120, shape=(128, 128))
    torch.manual_seed(0)
    network = toy.small_cnn(60)
    return toy.rugged(network, network[-1], images), images, None
