"""ONNX operators as PyTorch functions: inputs by position, attributes by their ONNX names.

A wrong entry cannot give a wrong number: each converted graph is checked against ONNX Runtime
before use, and only ONNX Runtime scores.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

OLDEST_OPSET = 14
"""Older graphs are first lifted to this one."""
Ints = Sequence[int]
_DTYPES: dict[int, torch.dtype] = {
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16), torch.float32),
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


def _ints(values: Tensor | Ints | None) -> list[int]:
    """Newer opsets pass as inputs what older ones passed as attributes."""
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or ())


def _window_pads(x: Tensor, kernel: Ints, window: dict[str, Any]) -> list[int]:
    """Before each axis, then after each."""
    mode, ones = window.get("auto_pad", "NOTSET"), [1] * len(kernel)
    if not mode.startswith("SAME"):
        return list(window.get("pads", [0] * 2 * len(kernel)))
    sides = zip(x.shape[2:], kernel, window.get("strides", ones), window.get("dilations", ones), strict=True)
    totals = [max(0, (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in sides]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _last_axis_first(pads: Ints) -> list[int]:
    axes = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(axes)) for end in (0, axes)]


def _padded(x: Tensor, kernel: Ints, fill: float, window: dict[str, Any]) -> tuple[Tensor, list[int]]:
    """`x` with any padding applied that torch's operator would not take, and the padding that is left to it."""
    pads, axes = _window_pads(x, kernel, window), len(kernel)
    if pads[:axes] == pads[axes:] and (not fill or all(2 * p <= k for p, k in zip(pads, kernel, strict=False))):
        return x, pads[:axes]
    return functional.pad(x, _last_axis_first(pads), value=fill), [0] * axes


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    x, padding = _padded(x, weight.shape[2:], 0, window)
    convolve = getattr(functional, f"conv{len(padding)}d")
    strides, dilations = window.get("strides", 1), window.get("dilations", 1)
    convolved: Tensor = convolve(x, weight, bias, strides, padding, dilations, window.get("group", 1))
    return convolved


def _max_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **window: Any) -> Tensor:
    x, padding = _padded(x, kernel_shape, -math.inf, window)
    pool = getattr(functional, f"max_pool{len(padding)}d")
    pooled: Tensor = pool(x, kernel_shape, window.get("strides", 1), padding, window.get("dilations", 1), ceil_mode > 0)
    return pooled


def _average_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **window: Any) -> Tensor:
    if max(window.get("dilations", [1])) > 1:
        raise NotImplementedError("AveragePool with dilations")
    pads, axes = _window_pads(x, kernel_shape, window), len(kernel_shape)
    counted, strides = bool(window.get("count_include_pad")), window.get("strides", 1)
    pool: Callable[..., Tensor] = getattr(functional, f"avg_pool{axes}d")
    if pads[:axes] == pads[axes:] and all(2 * p <= k for p, k in zip(pads, kernel_shape, strict=False)):
        return pool(x, kernel_shape, strides, pads[:axes], bool(ceil_mode), counted)

    def with_zeros(values: Tensor) -> Tensor:
        return pool(functional.pad(values, _last_axis_first(pads)), kernel_shape, strides, 0, bool(ceil_mode))

    return with_zeros(x) if counted else with_zeros(x) / with_zeros(x.new_ones(1, 1, *x.shape[2:]))


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **options: float) -> Tensor:
    product = functional.linear(a.mT if options.get("transA") else a, b if options.get("transB") else b.mT)
    product = product * options.get("alpha", 1.0)
    return product if c is None else product + c * options.get("beta", 1.0)


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0, batch: int | None = None) -> Tensor:
    sizes = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(_ints(shape))]
    if batch and sizes and sizes[0] == batch and x.is_floating_point() and x.ndim > 1:
        sizes[0] = len(x)
    return x.reshape(sizes)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    count = starts.numel()
    ranges = zip(_ints(axes) or range(count), _ints(starts), _ints(ends), _ints(steps) or [1] * count, strict=True)
    for axis, *bounds in ranges:
        start, end, step = slice(*bounds).indices(last := x.shape[axis])
        if step < 0:  # which torch's slices do not take
            x, start, end, step = x.flip(axis), last - 1 - start, last - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int) -> Sequence[Tensor]:
    return torch.split(x, _ints(sizes) or math.ceil(x.shape[axis] / num_outputs), axis)


def _pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    listed, amounts = _ints(axes) or range(x.ndim), [0] * 2 * x.ndim
    for axis, before, after in zip(listed, _ints(pads), _ints(pads)[len(listed) :], strict=False):
        amounts[axis % x.ndim], amounts[axis % x.ndim + x.ndim] = before, after
    if mode == "constant":
        added, cut = ([bound(0, amount) for amount in _last_axis_first(amounts)] for bound in (max, min))
        x = functional.pad(x, added, value=0 if value is None else float(value))
        return functional.pad(x, cut) if any(cut) else x
    for axis, side in enumerate(x.shape):
        if any(ends := (amounts[axis], amounts[axis + x.ndim])):
            kept = np.arange(max(0, -ends[0]), side - max(0, -ends[1]))
            sources = np.pad(kept, np.maximum(ends, 0), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.as_tensor(sources, device=x.device))
    return x


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else x.clamp(*(b if b is None else b.item() for b in (low, high)))


def _local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    return functional.local_response_norm(x, size, alpha, beta, bias)


def _attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, **options: Any) -> Tensor:
    if q.ndim != 4 or any(value for name, value in options.items() if not name.endswith("num_heads")):
        raise NotImplementedError("Attention with options")
    return functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def _squeeze(x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    return x.squeeze(listed) if (listed := _ints(given) or list(axes)) else x.squeeze()


def _unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    listed = _ints(given) or axes
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(listed)) for axis in listed), x)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, given: Tensor | None = None, *, axes: Ints = (), keepdims: int = 1, **more: int) -> Tensor:
        if more.get("noop_with_empty_axes") and not (_ints(given) or axes):
            return function(x[None], dim=0)
        return function(x, dim=_ints(given) or list(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return operator


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[options.get("axis", -1) :], scale, bias, options.get("epsilon", 1e-5))


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=options.get("epsilon", 1e-5))


def _cast(x: Tensor, *, to: int, **_: Any) -> Tensor:
    """Floats keep the precision that the copy is run in."""
    return x if x.is_floating_point() and _DTYPES[to].is_floating_point else x.to(_DTYPES[to])


def _along(axis: int, x: Tensor, values: Tensor) -> Tensor:
    """One value for all of `x`, or one for each place on that axis."""
    return values.to(x.device).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.numel() > 1 else values.sum()


def _quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, **_: Any) -> Tensor:
    """The integers stay floats, so that a gradient can go straight through."""
    limits = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    levels = (x / _along(axis, x, scale)).round()
    return (levels if zero is None else levels + _along(axis, x, zero)).clamp(limits.min, limits.max)


def _dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, **_: Any) -> Tensor:
    return (x.float() if zero is None else x.float() - _along(axis, x, zero)) * _along(axis, x, scale)


def _constant(**attributes: Any) -> Tensor:
    return torch.as_tensor(next(iter(attributes.values())))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Attention": _attention,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Ceil": torch.ceil,
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, *, value=None: (torch.zeros(1) if value is None else value).expand(_ints(shape)),
    "Conv": _conv,
    "DequantizeLinear": _dequantise,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Dropout": lambda x, *_, **__: x,
    "Elu": functional.elu,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Floor": torch.floor,
    "Gather": lambda x, indices, *, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, w, b, *, epsilon=1e-5: functional.instance_norm(
        x, None, None, w, b, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LRN": _local_response_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "Log": torch.log,
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "MatMul": lambda a, b: functional.linear(a, b.T) if b.ndim == 2 else a @ b,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a % b,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Pad": _pad,
    "Pow": torch.pow,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "QuantizeLinear": _quantise,
    "Range": lambda start, limit, step: torch.arange(start.item(), limit.item(), step.item()),
    "Reciprocal": torch.reciprocal,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Round": torch.round,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Slice": _slice,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": _squeeze,
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Sub": torch.sub,
    "Swish": lambda x, *, alpha=1.0: x * (x * alpha).sigmoid(),
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Transpose": lambda x, *, perm=(): x.permute(*(perm or reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
