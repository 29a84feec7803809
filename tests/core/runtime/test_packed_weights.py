"""Convolutions with packed weights are the plain ones, only faster."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from uapforge.core.models.probes import agree
from uapforge.core.runtime import packed_weights

pytestmark = pytest.mark.skipif(not packed_weights._works(torch.float32), reason="this build of torch packs no weights")


@pytest.fixture(autouse=True, scope="module")
def small_layers_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_weights, "_LEAST_WEIGHTS", 0)
        yield


def twins(*arguments, **options):
    torch.manual_seed(0)
    plain = nn.Conv2d(6, 10, *arguments, **options).requires_grad_(False).to(memory_format=torch.channels_last)
    packed_weights.let_pack(packed := copy.deepcopy(plain))
    return plain, packed


def images(count, height, width):
    return torch.randn(count, 6, height, width).contiguous(memory_format=torch.channels_last).requires_grad_()


def same(plain, packed, input):
    outputs = plain(input), packed(input)
    gradients = (torch.autograd.grad(output.square().sum(), input)[0] for output in outputs)
    return agree(*outputs) and agree(*gradients)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), st.booleans(), st.lists(pairs(4, 9), min_size=2, max_size=3))
def test_outputs_and_gradients_are_the_same_as_shapes_change(kernel, stride, padding, bias, sizes):
    plain, packed = twins(kernel, stride, padding, bias=bias)
    with packed_weights.kept_in(store := {}):
        for count, size in enumerate(sizes, 1):
            assert same(plain, packed, input := images(count, *size))
            assert store[packed].shape == input.shape


@pytest.mark.parametrize(
    "options", [{"dilation": 2}, {"groups": 2}, {"padding": "same"}, {"padding": 1, "padding_mode": "reflect"}]
)
def test_an_unusual_convolution_is_left_alone(options):
    with packed_weights.kept_in(store := {}):
        assert same(*twins(3, **options), images(2, 8, 8)) and not store


def test_a_model_in_the_usual_layout_keeps_it():
    layer = twins(3)[1].to(memory_format=torch.contiguous_format)
    with packed_weights.kept_in({}):
        assert layer(images(2, 8, 8).contiguous()).is_contiguous()


def test_a_job_packs_for_its_steps_and_keeps_nothing(attack, monkeypatch):
    pack, batches = packed_weights._Packed, []
    monkeypatch.setattr(
        packed_weights, "_Packed", lambda layer, shape: (batches.append(shape[0]), pack(layer, shape))[1]
    )
    result = attack(gradients=64, tuning={"batch_size": 8, "precision": "float32"}).result
    assert set(batches) == {8} and len(batches) < result.cost.gradient_images / 8 and packed_weights._kept.get() is None
