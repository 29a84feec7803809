"""Priors that score every sample in a pass of their own.

Each is a function of the samples and δ, which is None until the prior is refreshed. It gives one score ≥ 0 a sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.tasks.task import entropy_of
from uapforge.errors import InputError

Score = Callable[[FittingSet, Tensor | None], Tensor]
_DROPOUT = 0.05


def _probabilities(samples: FittingSet, delta: Tensor | None) -> Tensor:
    return samples.problem.goal.probabilities(samples.outputs_under(delta))


def entropy(samples: FittingSet, delta: Tensor | None) -> Tensor:
    return entropy_of(_probabilities(samples, delta))


def margin(samples: FittingSet, delta: Tensor | None) -> Tensor:
    """1 − (p₁ − p₂), summed from the small probabilities, which float32 keeps where p₁ rounds to 1."""
    others = _probabilities(samples, delta).sort(descending=True).values[:, 1:]
    return others.sum(1) + others[:, 0]


def confidence(samples: FittingSet, delta: Tensor | None) -> Tensor:
    """1 − p₁."""
    return _probabilities(samples, delta).sort(descending=True).values[:, 1:].sum(1)


def ensemble(samples: FittingSet, delta: Tensor | None) -> Tensor:
    problem = samples.problem
    outputs = [samples.outputs_under(delta, model) for model in range(len(problem.networks))]
    outputs += [samples.forward(network, samples.ids, delta) for network in problem.prior_networks]
    return torch.stack([entropy_of(problem.goal.probabilities(each)) for each in outputs]).mean(0)


class _Layers(TorchFunctionMode):
    """Hands the input and weight of each convolution and linear layer to `visit`, which may change the input.

    Working on functions, not modules, it serves any architecture and converted ONNX graphs alike.
    """

    def __init__(self, visit: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.visit = visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.conv2d, functional.linear) and len(args) > 1:
            args = (self.visit(args[0], args[1]), *args[1:])
        return func(*args, **(kwargs or {}))


def boundary(samples: FittingSet, delta: Tensor | None) -> Tensor:
    """Features lie (z_y − z_j) / ‖w_y − w_j‖ from the last layer's boundary between classes y and j."""
    weights: list[Tensor] = []

    def note(features: Tensor, weight: Tensor) -> Tensor:
        weights.append(weight)
        return features

    with _Layers(note):
        samples.problem.forward(samples.pixels(samples.ids[:1]))
    logits = samples.outputs_under(delta)
    head = weights[-1].flatten(1).float() if weights else logits.new_empty(0, 0)
    if len(head) == 1:
        head = torch.cat([torch.zeros_like(head), head])
    if len(head) != logits.shape[1]:
        raise InputError("the boundary prior needs a model that ends in a linear layer; use margin", "prior")
    top, answers = logits.max(1, keepdim=True)
    distances = (top - logits) / torch.cdist(head[answers[:, 0]], head).clamp_min(1e-12)
    nearest = distances.scatter(1, answers, torch.inf).amin(1)
    return (-nearest / nearest.mean().clamp_min(1e-12)).exp()


def mc_dropout(samples: FittingSet, delta: Tensor | None, passes: int, generator: torch.Generator) -> Tensor:
    """Variance of the probabilities, with dropout before every layer but the first."""

    def drop(features: Tensor, weight: Tensor) -> Tensor:
        if features.shape[-2:] == samples.size and features.shape[1] <= 3:
            return features
        kept = torch.rand(features.shape, generator=generator, device=features.device) >= _DROPOUT
        return features * kept / (1 - _DROPOUT)

    with _Layers(drop):
        draws = [samples.forward(samples.problem.networks[0], samples.ids, delta) for _ in range(passes)]
    return torch.stack([samples.problem.goal.probabilities(draw) for draw in draws]).var(0).sum(1)


SCORES: dict[str, Score] = {
    "entropy": entropy,
    "margin": margin,
    "confidence": confidence,
    "boundary": boundary,
    "ensemble": ensemble,
}
