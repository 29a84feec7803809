"""Convolutions that keep their weights in the layout that a CPU's kernels read.

PyTorch rearranges the weights at every pass, which takes up to a third of a step on a few small crops. The operators
here are those that `torch.compile` uses to avoid that, and give the same gradients.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 50_000
"""Fewer are rearranged in less time than a call through Python takes."""


class _Packed:
    """A layer's weights for inputs of one shape. For another shape, they can be many times slower than plain ones."""

    def __init__(self, layer: nn.Conv2d, shape: torch.Size) -> None:
        self.shape, self.bias = shape, layer.bias
        padding, rest = [int(side) for side in layer.padding], (layer.stride, layer.dilation, layer.groups)
        room = [n + 2 * p - k for n, p, k in zip(shape[2:], padding, layer.kernel_size, strict=True)]
        steps, unread = zip(*map(divmod, room, layer.stride), strict=True)
        output = shape[0], layer.out_channels, *(n + 1 for n in steps)
        self.geometry, self.transposed_geometry = (padding, *rest), (padding, unread, *rest)
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(layer.weight, *self.geometry, shape)
        self.transposed = torch.ops.mkldnn._reorder_convolution_transpose_weight(
            layer.weight, *self.transposed_geometry, output
        )


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, packed: _Packed) -> Any:
        context.packed = packed
        convolve = torch.ops.mkldnn._convolution_pointwise
        return convolve(input, packed.weight, packed.bias, *packed.geometry, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        packed, convolve = context.packed, torch.ops.mkldnn._convolution_transpose_pointwise
        return convolve(gradient, packed.transposed, None, *packed.transposed_geometry, "none", [], ""), None


Store = dict[nn.Conv2d, _Packed]
_kept: ContextVar[Store | None] = ContextVar("packed", default=None)
"""Not on the model, which outlives the job."""


class _Packing(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        kept = _kept.get()
        if kept is None or not input.is_contiguous(memory_format=torch.channels_last) or not _works(input.dtype):
            return super().forward(input)
        if self not in kept or kept[self].shape != input.shape:
            if not input.requires_grad:  # only steps repeat a shape often enough
                return super().forward(input)
            kept[self] = _Packed(self, input.shape)
        output: Tensor = _Convolve.apply(input, kept[self])
        return output


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    """Not every build of torch has the operators, and not every CPU has them for every type."""
    layer, input = nn.Conv2d(8, 8, 1, dtype=dtype).requires_grad_(False), torch.ones(1, 8, 2, 2, dtype=dtype)
    try:
        with torch.enable_grad():
            _Convolve.apply(input.requires_grad_(), _Packed(layer, input.shape)).sum().backward()
    except (AttributeError, RuntimeError):
        return False
    return True


def let_pack(model: nn.Module) -> None:
    """For a model on a CPU, with frozen weights. It packs them within `kept_in`."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.weight.numel() >= _LEAST_WEIGHTS:
            usual = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
            if usual and not isinstance(layer.padding, str):
                layer.__class__ = _Packing


def unavailable_for(model: nn.Module, dtype: torch.dtype) -> bool:
    """Whether the model has layers that would pack their weights, but cannot."""
    return any(isinstance(layer, _Packing) for layer in model.modules()) and not _works(dtype)


@contextlib.contextmanager
def kept_in(store: Store | None) -> Iterator[None]:
    token = _kept.set(store)
    try:
        yield
    finally:
        _kept.reset(token)
