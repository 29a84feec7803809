"""Copies of modules, by ways that lean on torch's insides."""

import copy
from collections import OrderedDict

import torch
from torch import Tensor, nn

from uapforge.core.models.classifier import Logits

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped_copy(module: nn.Module) -> nn.Module:
    """Of a caller's module, without what `torch.compile` or data parallelism put around it."""
    module = getattr(module, "_orig_mod", module)
    # Pruning and weight norm keep weights that are computed from others, which deepcopy refuses.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    derived = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    with torch.no_grad():  # or the weights of a TorchScript module's copy would be results, not leaves
        return copy.deepcopy(module.module if isinstance(module, _WRAPPERS) else module, derived)


def trainable_copy(model: Logits) -> Logits:
    """With weights of its own, in the fast layout."""
    trainable = unwrapped_copy(model)
    assert isinstance(trainable, Logits)
    for weight in trainable.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=model.layout)
    return trainable


def sharing_weights(model: Logits) -> Logits:
    """A deep copy on the same weights' memory. Most of a plain one's time goes to each module's empty hook tables."""
    made: dict[int, object] = {id(weight): nn.Parameter(weight.data, False) for weight in model.parameters()}
    for module in model.modules():
        made |= {
            id(table): OrderedDict() for table in vars(module).values() if type(table) is OrderedDict and not table
        }
    return copy.deepcopy(model, made)
