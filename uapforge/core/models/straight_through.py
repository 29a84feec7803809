"""Gradients through operators that have none: the values stay, and the gradient passes as if they were not there.

This is the straight-through estimator (Bengio et al. 2013). Working on torch's functions, it serves any module and
converted ONNX graphs alike.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uapforge.core.models.classifier import SATURATED_LEAD, Logits

_STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "detach"}


class _Passing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.last_softmax: tuple[Tensor, Tensor] | None = None
        """Its input and its output."""
        self.met_a_step = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.removesuffix("_") in _STEPS and args[0].requires_grad:
            fixed, self.met_a_step = args[0].detach(), True
            passed = getattr(fixed, name.removesuffix("_"))(*args[1:], **kwargs or {}) + (args[0] - fixed)
            return args[0].copy_(passed) if name.endswith("_") else passed
        result = func(*args, **kwargs or {})
        if name == "softmax" and args:
            self.last_softmax = args[0], result
        return result


def outputs(model: Logits, images: Tensor) -> Tensor:
    """A final softmax is left out too, as one that gives exactly 0 and 1 is such a step."""
    with _Passing() as passing:
        scores: Tensor = model(images)
    if model.head == "softmax" and passing.last_softmax:
        logits, probabilities = (each.float().flatten(1) for each in passing.last_softmax)
        if probabilities.shape == scores.shape and torch.allclose(probabilities, scores.exp(), atol=1e-4):
            scores = logits.log_softmax(1)
    return scores


def has_steps(model: Logits, images: Tensor) -> bool:
    """Whether `outputs` would give these images other gradients than the model does. One forward pass."""
    with torch.enable_grad(), _Passing() as passing:
        scores = model(images.clone().requires_grad_())
    return passing.met_a_step or (model.head == "softmax" and bool(scores.topk(2).values.min() < -SATURATED_LEAD))
