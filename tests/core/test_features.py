"""The reward for strong features: where they are read, and when it counts."""

import pytest
import timm
import torch
from torch import nn

from testbed import toy
from uapforge.core import features, fitting
from uapforge.core.objective import Objective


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
    both, pooled = tapped(network, images), network.forward_features(images).mean((2, 3))
    assert torch.equal(both[:, :-1], network(images))
    assert torch.allclose(both[:, -1], pooled.square().mean(1).log(), atol=1e-4)


class OneByOne(nn.Sequential):
    def forward(self, images):
        return torch.cat([nn.Sequential.forward(self, image) for image in images.split(1)])


@pytest.mark.parametrize(
    "network",
    [nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), OneByOne(toy.small_cnn().eval())],
)
def test_a_network_without_such_a_batch_of_features_has_no_energy(network):
    both = tapped(network, torch.rand(3, 3, 16, 16))
    assert both.shape == (3, 5) and not both[:, -1].any()


@pytest.mark.parametrize(("growth", "rewarded"), [(0.5, 16), (-0.5, 3)])
def test_the_reward_lasts_only_while_delta_strengthens_features(attack, many_classes, monkeypatch, growth, rewarded):
    gradient, swells = Objective.gradient, []

    def with_growth(self, delta, batch, softness, swell):
        swells.append(float(swell))
        *rest, measured = gradient(self, delta, batch, softness, swell)
        return *rest, torch.full_like(measured, growth)

    monkeypatch.setattr(Objective, "gradient", with_growth)
    attack(*many_classes, gradients=64)
    assert [swell > 0 for swell in swells] == [step < rewarded for step in range(16)]


def test_a_resumed_job_goes_on_with_the_same_reward(attack, many_classes, monkeypatch):
    fit, checkpoints = fitting.fit, []

    def resuming(task, validation, start, watcher, _):
        watcher.resumable = lambda step, checkpoint: checkpoints.append(checkpoint())
        return fit(task, validation, start, watcher, checkpoints[1] if checkpoints else None)

    monkeypatch.setattr(fitting, "fit", resuming)
    whole, resumed = (attack(*many_classes, gradients=64) for _ in range(2))
    assert len(checkpoints) == 4 + 2 and (whole.delta == resumed.delta).all()


@pytest.mark.parametrize("fields", [{"gradients": 2000}, {"gradients": 64, "tuning": {"loss": "margin"}}])
def test_a_longer_job_or_another_loss_has_no_reward_and_reads_no_features(attack, many_classes, monkeypatch, fields):
    monkeypatch.delattr(features, "with_log_energy")
    assert not attack(*many_classes, **fields).result.provenance.plan["swells"]


def test_the_reward_strengthens_the_features(attack, many_classes, monkeypatch):
    network, images, _ = many_classes

    def energy():
        delta = torch.from_numpy(attack(*many_classes, gradients=64).delta)
        return network[:-1](((toy.unit(images) + delta).clamp(0, 1) - 0.5) / 0.25).square().mean()

    rewarded = energy()
    monkeypatch.setattr("uapforge.core.setting._SWELL", 0)
    assert rewarded > energy()
