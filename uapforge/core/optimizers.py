"""Turns a gradient into a direction whose entries are about 1 in size."""

import torch
from torch import Tensor

from uapforge.core.snapshots import Stateful


class SignSGD(Stateful):
    """The classic step: the gradient's sign under L∞, and the gradient at unit length under L2."""

    def __init__(self, per_entry: bool) -> None:
        self.per_entry = per_entry

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign() if self.per_entry else unit_rms(gradient)


class Adam(Stateful):
    """Adam with β = (0.25, 0.99) on gradients of unit size.

    Inside an L2 ball one scale serves all entries: scaling each would move δ off the steepest way.
    """

    STATE = ("mean", "square", "steps")

    def __init__(self, delta: Tensor, per_entry: bool) -> None:
        self.per_entry = per_entry
        self.mean, self.square, self.steps = torch.zeros_like(delta), torch.zeros_like(delta), 0

    def direction(self, gradient: Tensor) -> Tensor:
        gradient = unit_rms(gradient)
        self.steps += 1
        mean = self.mean.lerp_(gradient, 0.75) / (1 - 0.25**self.steps)
        if not self.per_entry:
            return mean
        square = self.square.lerp_(gradient.square(), 0.01) / (1 - 0.99**self.steps)
        return mean / (square.sqrt() + 1e-8)


Optimizer = SignSGD | Adam


def unit_rms(gradient: Tensor) -> Tensor:
    gradient = gradient / gradient.abs().max().clamp_min(1e-37)  # squares of a saturated loss underflow
    return gradient / gradient.square().mean().sqrt().clamp_min(1e-12)
