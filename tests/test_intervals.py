import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uapforge.intervals import wilson


def test_wilson_gives_the_textbook_interval():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@given(st.integers(20, 1000), st.floats(0.02, 0.98))
def test_wilson_covers_the_true_rate(count, rate):
    chances = torch.distributions.Binomial(count, torch.tensor(rate).double()).log_prob(torch.arange(count + 1.0)).exp()
    low, high = torch.tensor([wilson(hits / count, count) for hits in range(count + 1)]).T
    assert 0.915 < chances[(low <= rate) & (rate <= high)].sum() < 0.995
