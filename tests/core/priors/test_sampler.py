import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.core.strategies import randn, seeds
from uapforge.core.priors.sampler import balanced_subset, weights_of


@given(seeds, st.integers(1, 300), st.floats(0.01, 1), st.floats(1, 30), st.floats(0, 12))
def test_weights_keep_the_top_share_and_the_cap(seed, count, share, cap, skew):
    scores = (randn(seed, count) * skew).exp()
    weights = weights_of(scores, torch.arange(count), share, cap)
    kept = weights > 0
    assert kept.sum() == math.ceil(share * count)
    assert weights.sum() == pytest.approx(1, abs=1e-4)
    assert weights.max() <= cap / kept.sum() * (1 + 1e-4)
    assert kept.all() or scores[kept].min() >= scores[~kept].max()


def test_the_cap_cuts_no_more_than_it_must():
    weights = weights_of(torch.tensor([1000.0] + [1.0] * 99), torch.arange(100), 1, 10)
    assert weights[0] == pytest.approx(0.1)


def test_the_subset_is_balanced_and_of_middling_entropy():
    sureness = torch.linspace(0.1, 9, 300)
    classes = torch.tensor([0, 0, 0, 0, 1, 2] * 50)
    subset = balanced_subset(classes, -sureness, 30)
    assert classes[subset].bincount().tolist() == [10, 10, 10]
    assert subset.min() > 100 and subset.max() < 200
