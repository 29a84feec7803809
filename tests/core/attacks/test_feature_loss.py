"""The loss on the energy of the pooled features, and when it counts."""

import pytest
import torch

from testbed import toy
from uapforge.core.attacks.gradient import GradientAttack
from uapforge.core.attacks.objective import Objective
from uapforge.core.models import features


@pytest.mark.parametrize(("gain", "steps"), [(0.5, 16), (-0.5, 3)])
def test_it_counts_only_while_delta_strengthens_the_features(attack, many_classes, monkeypatch, gain, steps):
    gradient, weights = Objective._gradient, []

    def with_gain(self, *inputs, **options):
        weights.append(float(inputs[-1]))
        *rest, measured = gradient(self, *inputs, **options)
        return *rest, torch.full_like(measured, gain)

    monkeypatch.setattr(Objective, "_gradient", with_gain)
    attack(*many_classes, gradients=64)
    assert [weight > 0 for weight in weights] == [step < steps for step in range(16)]


def test_a_resumed_job_goes_on_with_it(attack, many_classes, monkeypatch):
    run, checkpoints = GradientAttack.run, []

    def resuming(self, problem, callbacks, _):
        callbacks.resumable = lambda step, checkpoint: checkpoints.append(checkpoint())
        return run(self, problem, callbacks, checkpoints[1] if checkpoints else None)

    monkeypatch.setattr(GradientAttack, "run", resuming)
    whole, resumed = (attack(*many_classes, gradients=64) for _ in range(2))
    assert len(checkpoints) == 4 + 2 and (whole.delta == resumed.delta).all()


@pytest.mark.parametrize("fields", [{"gradients": 2000}, {"gradients": 64, "tuning": {"loss": "margin"}}])
def test_a_longer_job_or_another_loss_goes_without_and_reads_no_features(attack, many_classes, monkeypatch, fields):
    monkeypatch.delattr(features, "with_log_energy")
    assert not attack(*many_classes, **fields).result.provenance.plan["feature_loss"]


def test_it_strengthens_the_features(attack, many_classes, monkeypatch):
    network, images, _ = many_classes

    def energy():
        delta = torch.from_numpy(attack(*many_classes, gradients=64).delta)
        return network[:-1](((toy.unit(images) + delta).clamp(0, 1) - 0.5) / 0.25).square().mean()

    with_it = energy()
    monkeypatch.setattr("uapforge.core.attacks.schedule._FEATURE_WEIGHT", 0)
    assert with_it > energy()
