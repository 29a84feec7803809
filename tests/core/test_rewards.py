"""The rewards of a descent's first steps: when each counts, and what it does."""

import pytest
import torch

from tests.support import toy
from uapforge.core import features, fitting
from uapforge.core.objective import Objective
from uapforge.core.rewards import Rewards


@pytest.mark.parametrize(("growth", "rewarded"), [(0.5, 16), (-0.5, 3)])
def test_the_reward_lasts_only_while_delta_strengthens_features(attack, many_classes, monkeypatch, growth, rewarded):
    gradient, swells = Objective.gradient, []

    def with_growth(self, delta, batch, softness, swell, herd):
        swells.append(float(swell))
        *rest, measured, drift = gradient(self, delta, batch, softness, swell, herd)
        return *rest, torch.full_like(measured, growth), drift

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


@pytest.mark.parametrize(
    ("fields", "herds"), [({}, True), ({"target": 1}, False), ({"tuning": {"loss": "cosine"}}, False)]
)
def test_only_the_untargeted_margin_loss_herds(attack, fields, herds):
    assert attack(gradients=32, **fields).result.provenance.plan["herds"] == herds


@pytest.mark.parametrize("favourite", [0, 3])
def test_images_are_herded_into_the_class_that_delta_favours(attack, cnn, monkeypatch, favourite):
    def drifting(self, growth, drift):
        self.drift = torch.eye(4)[favourite]

    def chance():
        delta = torch.from_numpy(attack(gradients=256).delta)
        return (
            cnn(((toy.unit(toy.stripes(200)[0]) + delta).clamp(0, 1) - 0.5) / 0.25).log_softmax(1)[:, favourite].mean()
        )

    monkeypatch.setattr(Rewards, "observe", drifting)
    herded = chance()
    monkeypatch.setattr("uapforge.core.setting._HERD", 0.0)
    assert herded > chance()


def test_the_favoured_class_is_the_one_that_delta_sends_images_to(attack, cnn, monkeypatch):
    observe, seen = Rewards.observe, []
    monkeypatch.setattr(Rewards, "observe", lambda self, *effects: (seen.append(self), observe(self, *effects)))
    delta = torch.from_numpy(attack().delta)
    answers = cnn(((toy.unit(toy.stripes(200)[0]) + delta).clamp(0, 1) - 0.5) / 0.25).argmax(1)
    assert seen[-1].drift.argmax() == answers.bincount().argmax()
