"""The optimizer of the weights. In a few hundred steps it gains far more than Adam does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uapforge.core.optimizers import unit_rms
from uapforge.core.snapshots import Stateful

_MOMENTUM = 0.9


class Muon(Stateful):
    """Nesterov momentum, orthogonalised (Jordan et al. 2024). torch's takes no convolutions, and needs bfloat16.

    A step is a share of each tensor's own size, so that one learning rate suits models trained in any way.
    """

    STATE = ("momenta",)

    def __init__(self, weights: Sequence[Tensor], factors: Sequence[float]) -> None:
        self.weights, self.momenta = weights, [torch.zeros_like(weight) for weight in weights]
        self.sizes = [f * float(w.detach().square().mean().sqrt()) for w, f in zip(weights, factors, strict=True)]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Uses the gradients up."""
        for weight, momentum, size in zip(self.weights, self.momenta, self.sizes, strict=True):
            if weight.grad is not None:
                direction = unit_rms(weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM))
                if weight.ndim > 1:
                    direction = orthogonalised(direction.flatten(1)).view(weight.shape)
                weight.sub_(direction, alpha=learning_rate * size)
                weight.grad = None


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton–Schulz steps. Its entries have a root mean square of about 1, before and after."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    result = matrix / matrix.numel() ** 0.5
    for _ in range(4):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), result, beta=3.4445)
    scaled: Tensor = result * matrix.shape[1] ** 0.5
    return scaled
