"""Where a network's pooled features are read."""

import pytest
import timm
import torch
from torch import nn

from testbed import toy
from uapforge.core.models import features


def tapped(network, images):
    with torch.no_grad(), features.tapping_head(network):
        network(images[:1])
    return features.with_log_energy(network, images)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "efficientnet_b0"])
def test_the_features_are_those_after_the_last_pooling_whatever_the_head(name):
    torch.manual_seed(0)
    network, images = timm.create_model(name).eval(), torch.rand(3, 3, 64, 64)
    for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.bias.data.normal_()  # or an untrained network's features vanish
    (logits, energy), pooled = tapped(network, images), network.forward_features(images).mean((2, 3))
    assert torch.equal(logits, network(images))
    assert torch.allclose(energy, pooled.square().mean(1).log(), atol=1e-4)


class OneByOne(nn.Sequential):
    def forward(self, images):
        return torch.cat([nn.Sequential.forward(self, image) for image in images.split(1)])


@pytest.mark.parametrize(
    "network",
    [nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), OneByOne(toy.small_cnn().eval())],
)
def test_a_network_without_such_a_batch_of_features_has_no_energy(network):
    logits, energy = tapped(network, torch.rand(3, 3, 16, 16))
    assert logits.shape == (3, 4) and energy is None
