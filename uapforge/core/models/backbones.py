"""A classifier without its last layer, whose embeddings image search is often built on."""

import copy
from weakref import WeakKeyDictionary

from torch import nn

from uapforge.core.models.classifier import Classifier, assemble
from uapforge.errors import InputError

_made: WeakKeyDictionary[Classifier, Classifier] = WeakKeyDictionary()
"""So that their tuned copies last as long as the classifier's do."""


def backbone_of(model: Classifier) -> Classifier:
    """The model itself, unless it is known to be a classifier."""
    if model.task == "single_label" and model not in _made:
        _made[model] = _without_head(model)
    return _made.get(model, model)


def _without_head(model: Classifier) -> Classifier:
    network, reference = model.reference.network, model.reference
    layers = network.named_modules() if isinstance(network, nn.Module) else ()
    heads = [name for name, each in layers if isinstance(each, nn.Linear) and each.out_features == model.classes.count]
    if not (isinstance(network, nn.Module) and heads and reference.head == "logits"):
        raise InputError(
            f"{model.name} is a classifier whose last layer cannot be taken off; give it without that layer. If it "
            "gives embeddings already, add it again with --task embedding",
            "task",
        )
    network = copy.deepcopy(network).cpu()
    network.set_submodule(heads[-1], nn.Identity())
    return assemble(
        model.name,
        network,
        reference.preprocessing,
        (),
        f"the backbone of {model.sha256}",
        files=model.files,
        task="embedding",
        output=reference.output,
        transform=model.transform,
    )
