"""The energy of the pooled features that a network's head takes.

Some networks are fooled by drowning an image's features in δ's own, and others by erasing them. On the first kind the
energy's gradient is much the same for every image, so a few small batches find what the loss alone needs many for.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from uapforge.core.models.classifier import Logits


@contextlib.contextmanager
def finding_head(model: Logits) -> Iterator[None]:
    """Around a pass of one image: sets `pooled_into` to the first layer after the last that saw several places."""
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)}

    def before(module: nn.Conv2d | nn.Linear, inputs: tuple[Tensor]) -> None:
        width = module.in_channels if isinstance(module, nn.Conv2d) else module.in_features
        model.pooled_into = "" if inputs[0].numel() > width else model.pooled_into or names[module]

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(before))
        yield


def with_log_energy(model: Logits, images: Tensor) -> Tensor:
    """N×(K+1): the logits, then the logarithm of the features' mean square, or 0 if the model has no such layer."""
    if not model.pooled_into:
        return nn.functional.pad(model(images), (0, 1))
    seen: list[Tensor] = []
    with model.get_submodule(model.pooled_into).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(images)
    energy = seen[-1].reshape(len(images), -1).float().square().mean(1, keepdim=True)
    return torch.cat([logits, (energy + 1e-20).log()], 1)
