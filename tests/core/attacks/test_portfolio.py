import numpy as np
import pytest
import torch

from testbed import toy
from uapforge.core.attacks.descent import Descent
from uapforge.core.attacks.gradient import GradientAttack
from uapforge.core.attacks.judge import Judge
from uapforge.core.attacks.objective import Objective
from uapforge.core.attacks.portfolio import Portfolio
from uapforge.core.callbacks import Callbacks
from uapforge.core.threats import patterns


def test_the_budget_goes_to_the_best_trials_and_the_best_of_all_is_delivered(attack, monkeypatch):
    finish, seen = Portfolio.finish, []

    def noting(self, trial, delta):
        finish(self, trial, delta)
        seen.append(self.finished[-1] | {"start": trial.start})

    monkeypatch.setattr(Portfolio, "finish", noting)
    outcome = attack(gradients=12000, xi="4/255")
    first, second, last = (sorted(part, key=lambda each: -each["score"]) for part in (seen[:3], seen[3:5], seen[5:]))
    assert [id(each["start"]) for each in seen[3:]] == [id(each["delta"]) for each in (*first[:2], second[0])]
    assert (outcome.delta == max(first + second + last, key=lambda each: each["score"])["delta"].numpy()).all()
    assert outcome.result.cost.gradient_images == 12000
    assert sum(trial["delivered"] for trial in outcome.result.provenance.plan["trials"]) == 1


@pytest.mark.parametrize(
    ("rates", "budget", "gradients"),
    [
        ((0.99,), {}, 3072),
        ((0.3, 0.3, 0.3, 0.4, 0.4, 0.405), {}, 12288),
        ((0.3, 0.3, 0.3, 0.4, 0.4, 0.5, 0.505), {}, 24576),
        ((0.3, 0.3, 0.3, 0.4, 0.4, 0.5, 0.6, 0.7), {}, 49152),
        ((0.3, 0.3, 0.3, 0.4, 0.4, 0.5), {"gradients": 12288}, 12288),
    ],
)
def test_only_the_default_budget_follows_the_jobs_progress(attack, monkeypatch, rates, budget, gradients):
    scores, fractions = iter((0.1, 0.1, *rates)), []  # the first two are of patterns
    monkeypatch.setattr(Judge, "score", lambda self, delta: (next(scores, rates[-1]),) * 2)
    monkeypatch.setattr(Callbacks, "point", lambda self, point, fraction, delta: fractions.append(fraction))
    assert attack(budget=budget).result.cost.gradient_images == pytest.approx(gradients, abs=16)
    assert fractions == sorted(fractions) and fractions[-1] <= 1


@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize(("seconds", "has_trials"), [(1, False), (20, True)])
def test_a_second_on_a_fast_device_goes_to_one_descent(attack, monkeypatch, side, seconds, has_trials):
    def stop(self, plan, *_):
        raise StopIteration(plan)

    monkeypatch.setattr(GradientAttack, "_pace", lambda *_: (16384, True, 0))
    monkeypatch.setattr(Portfolio, "__init__", stop)
    with pytest.raises(StopIteration) as planned:
        attack(images=toy.stripes(200, shape=(side, side))[0], labels=None, budget={"seconds": seconds})
    assert (len(planned.value.value.starts) > 1) == has_trials


def test_a_pattern_is_delivered_if_the_descents_spoil_it(attack, monkeypatch):
    monkeypatch.setattr(Descent, "delivered", lambda self: self.threat.quantise(self.delta * 0.1))
    delta = torch.from_numpy(attack(xi="32/255").delta)
    assert any(torch.allclose(delta, pattern.signs(delta.shape) * 32 / 255) for pattern in patterns.BANK)


def test_a_stored_delta_is_kept_if_the_descent_from_it_does_worse(attack, monkeypatch):
    good = attack().delta
    monkeypatch.setattr(Descent, "delivered", lambda self: self.threat.quantise(self.delta * 0.1))
    assert (attack(start_from=good).delta == good).all()


def test_candidates_are_compared_on_images_that_no_step_draws(attack, monkeypatch):
    gradient, finish, drawn, judged = Objective.gradient, Portfolio.finish, set(), set()

    def drawing(self, delta, batch, step):
        drawn.update(image.numpy().tobytes() for image in self.samples.pixels(batch.ids))
        return gradient(self, delta, batch, step)

    def judging(self, *given):
        judged.update(image.numpy().tobytes() for image in self.judge.images)
        finish(self, *given)

    monkeypatch.setattr(Objective, "gradient", drawing)
    monkeypatch.setattr(Portfolio, "finish", judging)
    attack(images=toy.stripes(300)[0], labels=None)
    assert len(drawn) > 150 and len(judged - drawn) >= 210 // 5


def test_a_checkpoint_does_not_grow_with_the_classes(attack, monkeypatch):
    run, sizes = GradientAttack.run, []

    def measuring(self, problem, callbacks, _):
        callbacks.resumable = lambda step, checkpoint: sizes.append(len(checkpoint()))
        return run(self, problem, callbacks, None)

    monkeypatch.setattr(GradientAttack, "run", measuring)
    images, _ = toy.stripes(600)
    torch.manual_seed(0)
    network = toy.small_cnn(21_000)
    attack(toy.rugged(network, network[-1], images), images, None, gradients=128, validate_every=32)
    assert 0 < max(sizes) < 21_000 * 4  # which is one image's outputs


@pytest.mark.parametrize("budget", [{}, {"queries": 4000}])
def test_a_job_resumed_in_any_round_gives_the_same_delta(attack, monkeypatch, budget):
    run, saved, resume_from = GradientAttack.run, [], [None]

    def resuming(self, problem, callbacks, _):
        if not saved:
            callbacks.resumable = lambda step, checkpoint: saved.append(checkpoint())
        return run(self, problem, callbacks, resume_from[0])

    monkeypatch.setattr(GradientAttack, "run", resuming)
    whole = attack(budget=budget, xi="4/255")
    for share in (0.15, 0.5, 0.9):
        resume_from[0] = saved[int(share * len(saved))]
        resumed = attack(budget=budget, xi="4/255")
        assert np.array_equal(whole.delta, resumed.delta)
        assert resumed.result.cost.forward_images == whole.result.cost.forward_images
        assert [point.loss for point in resumed.curve] == [point.loss for point in whole.curve]


@pytest.mark.parametrize(
    ("pattern_rate", "options", "losses"),
    [
        (0.8, {"gradients": 12000}, ["margin", "mixed", "margin"]),
        (0.2, {"gradients": 12000}, ["mixed", "mixed", "margin"]),
        (0.8, {"gradients": 256}, ["margin"]),
        (0.2, {"gradients": 256}, ["mixed"]),
        (0.2, {"gradients": 256, "tuning": {"loss": "margin"}}, ["margin"]),
    ],
)
def test_the_margin_loss_is_not_left_alone_with_images_far_from_the_boundary(
    attack, monkeypatch, pattern_rate, options, losses
):
    monkeypatch.setattr(Judge, "score", lambda self, delta: (pattern_rate,) * 2)
    trials = attack(**options).result.provenance.plan["trials"]
    assert [trial["loss"] for trial in trials if "loss" in trial][:3] == losses


def test_photos_of_few_classes_get_the_mixed_loss(attack):
    outcome = attack(images=toy.stripes(120, shape=(128, 128))[0], labels=None, gradients=32, single_class=True)
    assert outcome.result.provenance.plan["loss"] == "mixed"


def test_a_margin_share_of_one_is_the_margin_loss(attack, monkeypatch):
    def delta(loss):
        return attack(gradients=256, tuning={"loss": loss}).delta

    margin, mixed, start = delta("margin"), delta("mixed"), Objective.__init__
    monkeypatch.setattr(Objective, "__init__", lambda *given: start(*given[:-1], margin_share=1))
    assert np.array_equal(delta("mixed"), margin) and not np.array_equal(mixed, margin)
