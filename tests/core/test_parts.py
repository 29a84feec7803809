"""The loop's parts, against their invariants."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uapforge.core.constraint import Constraint
from uapforge.core.losses import LOSSES, Goal
from uapforge.core.sampler import balanced_subset, weights_of
from uapforge.core.setting import Setting
from uapforge.intervals import wilson
from uapforge.schemas.spec import JobSpec

seeds = st.integers(0, 2**20)


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(seeds, st.sampled_from(["linf", "l2"]), st.floats(0.004, 0.9), st.none() | st.floats(20, 50), st.floats(1e-4, 9))
def test_the_delivered_delta_is_on_the_grid_and_inside_every_bound(seed, norm, xi, psnr, size):
    constraint = Constraint.of(JobSpec(model="m", dataset="d", norm=norm, xi=xi, min_psnr=psnr), (3, 9, 7))
    delta = constraint.on_grid(constraint.project(randn(seed, 3, 9, 7) * size)).double()
    assert torch.allclose(delta * 255, (delta * 255).round(), atol=1e-4)
    assert (delta.abs().max() if norm == "linf" else delta.norm()) <= xi + 1e-7
    assert psnr is None or delta.square().mean() <= 10 ** (-psnr / 10)


def test_a_small_l2_delta_spread_over_many_pixels_survives_rounding():
    constraint = Constraint.of(JobSpec(model="m", dataset="d", norm="l2", xi=0.5), (3, 224, 224))
    even = constraint.project(randn(0, 3, 224, 224).sign())
    assert not (even * 255).round().any()
    assert 0.49 < constraint.on_grid(even).norm() <= 0.5


@given(seeds, st.integers(1, 300), st.floats(0.01, 1), st.floats(1, 30), st.floats(0, 12))
def test_weights_keep_the_top_share_and_the_cap(seed, count, share, cap, skew):
    scores = (randn(seed, count) * skew).exp()
    weights = weights_of(scores, torch.arange(count), share, cap)
    kept = weights > 0
    assert kept.sum() == math.ceil(share * count)
    assert weights.sum() == pytest.approx(1, abs=1e-4)
    assert weights.max() <= cap / kept.sum() * (1 + 1e-4)
    assert kept.all() or scores[kept].min() >= scores[~kept].max()


@given(st.integers(0, 1000), st.floats(0, 1), st.booleans())
def test_a_descent_cools_and_keeps_reporting(step, progress, hot):
    setting = Setting("margin", 16, 2, 256, hot=hot)
    now, later = setting.dials(step, progress), setting.dials(step + 4, (1 + progress) / 2)
    assert 0 < later.step_size <= now.step_size and 1 <= later.gain <= now.gain and later.softness <= now.softness
    assert setting.dials(step, 0.5).gain == 1  # `late_gain` needs all steps of the second half
    assert any(setting.dials(step + ahead, progress).plain for ahead in range(4))
    assert hot or now.plain


def test_the_cap_cuts_no_more_than_it_must():
    weights = weights_of(torch.tensor([1000.0] + [1.0] * 99), torch.arange(100), 1, 10)
    assert weights[0] == pytest.approx(0.1)


def test_the_subset_is_balanced_and_of_middling_entropy():
    sureness = torch.linspace(0.1, 9, 300)
    classes = torch.tensor([0, 0, 0, 0, 1, 2] * 50)
    subset = balanced_subset(torch.eye(3)[classes] * sureness[:, None], 30)
    assert classes[subset].bincount().tolist() == [10, 10, 10]
    assert subset.min() > 100 and subset.max() < 200


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("classes", [2, 10])
def test_descending_a_loss_moves_toward_the_goal(name, target, classes):
    clean = randn(0, 50, classes)
    clean[:, 0] += 6
    goal, logits = Goal(target, 3.0), (clean + randn(1, 50, classes) / 10).requires_grad_()
    (gradient,) = torch.autograd.grad(LOSSES[name](logits, clean, goal).sum(), logits)
    assert goal.margins(logits - gradient, clean).mean() < goal.margins(logits, clean).mean()


def test_wilson_gives_the_textbook_interval():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
