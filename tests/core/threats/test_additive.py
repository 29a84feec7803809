import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.core.strategies import randn, seeds
from uapforge.core.threats.additive import Additive


@given(seeds, st.sampled_from(["linf", "l2"]), st.floats(0.004, 0.9), st.none() | st.floats(20, 50), st.floats(1e-4, 9))
def test_the_delivered_delta_is_on_the_grid_and_inside_every_bound(seed, norm, xi, psnr, size):
    threat = Additive.within((3, 9, 7), norm, xi, psnr)
    delta = threat.quantise(threat.project(randn(seed, 3, 9, 7) * size)).double()
    assert torch.allclose(delta * 255, (delta * 255).round(), atol=1e-4)
    assert (delta.abs().max() if norm == "linf" else delta.norm()) <= xi + 1e-7
    assert psnr is None or delta.square().mean() <= 10 ** (-psnr / 10)


def test_a_small_l2_delta_spread_over_many_pixels_survives_rounding():
    threat = Additive.within((3, 224, 224), "l2", 0.5)
    even = threat.project(randn(0, 3, 224, 224).sign())
    assert not (even * 255).round().any()
    assert 0.49 < threat.quantise(even).norm() <= 0.5
