"""The energy of the pooled features that a network's head takes.

Some networks are fooled by drowning an image's features in δ's own, and others by erasing them. On the first kind, a
reward for that energy finds in a few steps what the loss alone needs many for. On the second it leads astray.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from uapforge.core.models.classifier import Network

_pooled: ContextVar[list[Tensor]] = ContextVar("pooled")
"""Not kept on the model, which jobs in several threads may share."""


@contextlib.contextmanager
def tapping_head(model: nn.Module) -> Iterator[None]:
    """Around a pass of one image. Taps, for good, the first layer after the last that saw several places."""
    head: nn.Module | None = None

    def before(layer: nn.Conv2d | nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        nonlocal head
        width = layer.in_channels if isinstance(layer, nn.Conv2d) else layer.in_features
        head = (head or layer) if inputs and inputs[0].numel() == width else None

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(before))
        yield
    if head:
        head.register_forward_pre_hook(_tap)


def _tap(_: nn.Module, inputs: tuple[Tensor]) -> None:
    _pooled.get([]).append(inputs[0])


def with_log_energy(network: Network, images: Tensor) -> Tensor:
    """N×(K+1): the logits, then the logarithm of the features' mean square, or 0 where none were tapped."""
    pooled: list[Tensor] = []
    token = _pooled.set(pooled)
    try:
        logits = network(images)
    finally:
        _pooled.reset(token)
    if not pooled or len(pooled[-1]) != len(images):  # a network may send only some images to a layer
        return nn.functional.pad(logits, (0, 1))
    energy = pooled[-1].reshape(len(images), -1).float().square().mean(1, keepdim=True)
    return torch.cat([logits, (energy + 1e-20).log()], 1)
