"""Reads the pooled features that a network's head takes, for a loss on their energy."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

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


def with_log_energy(network: Network, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """The logits, and for each image the logarithm of its features' mean square, if any were tapped."""
    pooled: list[Tensor] = []
    token = _pooled.set(pooled)
    try:
        logits = network(images)
    finally:
        _pooled.reset(token)
    if not pooled or len(pooled[-1]) != len(images):  # a network may send only some images to a layer
        return logits, None
    energy = pooled[-1].reshape(len(images), -1).float().square().mean(1)
    return logits, (energy + 1e-20).log()
