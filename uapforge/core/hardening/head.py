"""Refits the last linear layer. Features that resist δ come out a little blurred, and it can undo much of that."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional


@torch.no_grad()
def refit(student: nn.Module, original: nn.Module, batches: Iterable[Tensor]) -> None:
    """By ridge regression on clean images, toward that layer's outputs in the original."""
    names = [name for name, layer in student.named_modules() if isinstance(layer, nn.Linear)]
    if not names:
        return
    head = student.get_submodule(names[-1])
    assert isinstance(head, nn.Linear)
    own: list[Tensor] = []
    wanted: list[Tensor] = []
    with (
        head.register_forward_pre_hook(lambda _, inputs: own.append(inputs[0])),
        original.get_submodule(names[-1]).register_forward_hook(lambda _, __, output: wanted.append(output.clone())),
    ):
        for images in batches:
            student(images), original(images)
    if not own or own[0].ndim != 2 or head.bias is None:  # an auxiliary head, or a layer inside the network
        return
    features = torch.cat(own).double()
    errors = torch.cat(wanted) - functional.linear(features, head.weight.double(), head.bias.double())
    centred, width = features - features.mean(0), features.shape[1]
    # The present weights count as much as one image for each feature, so that a few images cannot overfit.
    ridge = width * centred.square().mean().clamp_min(1e-30) * torch.eye(width).to(features)
    change = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ errors)
    head.weight.add_(change.T)
    head.bias.add_(errors.mean(0) - features.mean(0) @ change)
