import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import uapforge
from testbed import toy
from uapforge.core.threats.processing import process, process_with_gradients
from uapforge.schemas.options import Processing

PIXELS = toy.stripes(6, shape=(15, 18))[0].transpose(0, 3, 1, 2)


@given(st.none() | st.floats(0.05, 4), st.none() | st.integers(1, 8), st.none() | st.integers(1, 100), st.booleans())
def test_fitting_sees_the_pixels_that_scoring_does_and_has_a_gradient(resize, bits, quality, grey):
    processing, pixels = Processing(resize=resize, bit_depth=bits, jpeg_quality=quality), PIXELS[:, : 1 if grey else 3]
    images = (torch.tensor(pixels) / 255).requires_grad_()
    seen = process_with_gradients(images, processing)
    assert np.allclose(seen.detach() * 255, process(pixels, processing, np.arange(6)), atol=1e-3)
    assert torch.autograd.grad(seen.sum(), images)[0].mean() == pytest.approx(1, abs=0.01)


def test_the_gradient_of_jpeg_passes_a_wave_that_survives_and_not_one_that_is_rounded_away():
    wave = torch.cos(torch.pi / 8 * 3 * (torch.arange(16) + 0.5)).expand(1, 3, 16, 16)

    def kept(levels):
        images = (0.5 + wave * levels / 255).requires_grad_()
        seen = process_with_gradients(images, Processing(jpeg_quality=10))
        (gradient,) = torch.autograd.grad((seen * wave).sum(), images)
        return float(seen.detach().std()) > 0, float((gradient * wave).sum() / wave.square().sum())

    assert kept(1) == (False, pytest.approx(0, abs=0.2)) and kept(20) == (True, pytest.approx(1, abs=0.01))


def test_a_range_gives_each_image_its_own_setting_and_always_the_same():
    copies, keys = PIXELS[[0] * 20], np.arange(20)
    ranged = process(copies, Processing(jpeg_quality=(90, 30)), keys)
    fixed = {process(copies[:1], Processing(jpeg_quality=q), keys[:1]).tobytes() for q in range(30, 91)}
    assert len(found := {image.tobytes() for image in ranged}) > 15 and found <= fixed
    assert (process(copies[5:], Processing(jpeg_quality=(30, 90)), keys[5:]) == ranged[5:]).all()


def test_an_attacker_who_knows_of_the_processing_does_better(attack, cnn):
    fields, images = {"processing": {"resize": [0.6, 0.8]}, "xi": "6/255"}, toy.stripes(400, 1, contrast=(12, 24))[0]

    def rate(delta):
        scored = uapforge.evaluate(cnn, images, delta, mean=0.5, std=0.25, task="single_label", **fields)
        return scored.result.fooling_rate

    assert rate(attack(**fields).delta) > rate(attack(xi="6/255").delta)
