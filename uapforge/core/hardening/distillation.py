"""The loss: on a perturbed image, give what the original gives on the clean one. That needs no labels.

Feature maps are matched too (Liao et al. 2018). They say far more for each image than the class scores do, and they
teach the early layers to remove δ, where scores alone only move the decision boundary away from it.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

Maps = dict[str, Tensor]
_TEMPERATURE = 2
_FEATURE_WEIGHT = 3
_MAPS = 3
_maps: ContextVar[Maps | None] = ContextVar("maps", default=None)
"""Not kept on the model, which jobs in several threads may share."""


def losses(outputs: Tensor, taught: Tensor, maps: Maps, taught_maps: Maps) -> Tensor:
    """One for each image."""
    ours, theirs = ((logits / _TEMPERATURE).log_softmax(1) for logits in (outputs, taught))
    total = functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(1)
    for layer, own in maps.items():
        wanted = taught_maps[layer].float()
        errors = functional.mse_loss(own.float(), wanted, reduction="none").mean([*range(1, own.ndim)])
        total = total + _FEATURE_WEIGHT * errors / wanted.var().clamp_min(1e-12)
    return total


@torch.no_grad()
def matched_layers(model: nn.Module, images: Tensor) -> list[str]:
    """Those that end each third of the network: its blocks, if it is made of any."""
    # The fast copy folds batch norm into its convolutions, whose outputs therefore differ.
    layers = {n: m for n, m in model.named_modules() if not isinstance(m, nn.Conv2d | torch.jit.ScriptModule)}
    with outputs_of(model, list(layers)) as maps:
        model(images)
    listed = {child for layer in layers.values() if isinstance(layer, nn.Sequential | nn.ModuleList) for child in layer}
    blocks = [name for name in maps if layers[name] in listed and any(True for _ in layers[name].children())]
    names = list({maps[name]: name for name in blocks or maps}.values())  # nested blocks may end in one tensor
    ends = {math.ceil(len(names) * part / _MAPS) for part in range(1, _MAPS + 1)}
    return [name for count, name in enumerate(names, 1) if count in ends]


@contextlib.contextmanager
def outputs_of(model: nn.Module, layers: Sequence[str]) -> Iterator[Maps]:
    """During a pass, those that hold features for several places of each image: as a map, or as tokens."""
    maps: Maps = {}

    def keep(layer: str, _: nn.Module, __: object, output: object) -> None:
        if _maps.get() is maps and isinstance(output, Tensor) and output.ndim > 2 and output[0].squeeze().ndim > 1:
            maps[layer] = output

    with contextlib.ExitStack() as undo:
        undo.callback(_maps.reset, _maps.set(maps))
        for layer in layers:
            undo.enter_context(model.get_submodule(layer).register_forward_hook(partial(keep, layer)))
        yield maps
