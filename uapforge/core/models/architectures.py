"""Builds a network by its architecture's name and loads weights into it, whole or not at all.

timm and torchvision are imported where they are used: that takes as long as torch, and many models need neither.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import nn

from uapforge.core.models import cifar
from uapforge.core.models.state_dicts import Weights
from uapforge.errors import InputError, sample_of
from uapforge.schemas.model_config import ModelConfig

PLUGIN_GROUP = "uapforge.architectures"
"""Entry points here are callables of (classes, channels) that return an `nn.Module`."""
_AUXILIARY = re.compile(r"(^|\.)(AuxLogits|aux[12])\.")


def build(config: ModelConfig, weights: Weights) -> nn.Module:
    return next(readings(config, weights))


def readings(config: ModelConfig, weights: Weights, resizing: bool = True) -> Iterator[nn.Module]:
    """Each network that the weights fit, as timm and torchvision share some names, such as `vgg16`. Never none.

    With `resizing`, timm may also adapt weights whose names are right but whose shapes are not.
    """
    misfits = []
    for network in empty(config):
        misfits.append(misfit := _misfit(network, weights))
        if not misfit:
            yield loaded(config.architecture, network, weights)
    if all(misfits):
        renamed = misfits[0].keys() != {"of another shape"}
        if not ((renamed or resizing) and (translated := _loaded_by_timm(config, weights))):
            raise _refusal(config.architecture, min(misfits, key=lambda misfit: sum(map(len, misfit.values()))))
        yield translated


def loaded(architecture: str, network: nn.Module, weights: Weights) -> nn.Module:
    if misfit := _misfit(network, weights):
        raise _refusal(architecture, misfit)
    state = network.state_dict()  # for its batch counters, and the versions of its layers
    state.update({key: weights[key] for key in state if key in weights})
    network.load_state_dict(state)
    return network


def without_auxiliary_heads(weights: Weights) -> Weights:
    """Inception and GoogLeNet use them only in training, so fine-tunes drop them or leave them at 1,000 classes."""
    return {key: tensor for key, tensor in weights.items() if not _AUXILIARY.search(key)}


def _refusal(architecture: str, misfit: dict[str, list[str]]) -> InputError:
    detail = "; ".join(f"{kind}: {sample_of(keys)}" for kind, keys in misfit.items())
    return InputError(f"the weights do not fit {architecture}. {detail}")


def empty(config: ModelConfig) -> Iterator[nn.Module]:
    """The networks that the name may mean, untrained. Never none."""
    library, _, name = config.architecture.rpartition("/")
    classes, channels = config.head_size, config.pretrained_cfg.input_size[0]
    own: dict[str, Callable[[int, int], nn.Module]] = dict(cifar.ARCHITECTURES)
    own |= {plugin.name: plugin.load() for plugin in entry_points(group=PLUGIN_GROUP, name=name)}
    if not (classes or is_timms(config)):
        raise InputError(f"only timm's architectures load without a head; send {name} as ONNX, with --task embedding")
    if name in own:
        yield own[name](classes, channels)
        return
    import torchvision

    in_torchvision = library in ("", "torchvision") and name in torchvision.models.list_models(torchvision.models)
    if is_timms(config):
        yield _of_timm(config)
    elif not in_torchvision:
        raise InputError(
            f"unknown architecture {config.architecture!r}; name one of timm's or torchvision's, a plugin's, or one "
            f"of {', '.join(cifar.ARCHITECTURES)}. `models convert --arch FILE.py:CLASS` makes ONNX of any other"
        )
    if in_torchvision and classes:
        yield _of_torchvision(name, classes, channels, bool(config.model_args.get("transform_input")))


def is_timms(config: ModelConfig) -> bool:
    library, _, name = config.architecture.rpartition("/")
    if library not in ("", "timm") or ":" in name or name in cifar.ARCHITECTURES:
        return False
    import timm

    return bool(timm.is_model(name))


def _of_timm(config: ModelConfig, **loading: Any) -> nn.Module:
    import timm

    name, (channels, height, width) = config.architecture.rpartition("/")[2], config.pretrained_cfg.input_size
    # `create_model`'s own parameters can name files and URLs, so a config may not set them.
    if reserved := config.model_args.keys() & inspect.signature(timm.create_model).parameters.keys():
        raise InputError(f"model_args may not set {sample_of(reserved)}")
    options: dict[str, Any] = {"num_classes": config.head_size, "in_chans": channels}
    options |= {"global_pool": config.global_pool}
    if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = (height, width)
    try:
        network: nn.Module = timm.create_model(name, **options | config.model_args | loading)
    except (TypeError, AssertionError) as error:
        raise InputError(f"timm cannot build {name} from this config: {error}") from error
    return network


def _loaded_by_timm(config: ModelConfig, weights: Weights) -> nn.Module | None:
    """Through the filter with which timm reads the names and shapes of its older and foreign checkpoints."""
    if not (weights and is_timms(config)):
        return None
    stated = {"num_classes": config.head_size, "input_size": config.pretrained_cfg.input_size}
    overlay = stated | {"state_dict": weights, "source": "", "label_offset": 0}
    try:
        one, other = (_of_timm(config, pretrained=True, pretrained_cfg_overlay=dict(overlay)) for _ in range(2))
    except Exception:  # a filter's reaction to weights that are not its own
        return None
    # timm loads some families leniently. A layer that it left at random differs between the two.
    whole = all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))
    for attribute in ("pretrained_cfg", "default_cfg"):
        getattr(one, attribute).pop("state_dict", None)  # or every copy of the network would copy the weights twice
    return one if whole else None


def _of_torchvision(name: str, classes: int, channels: int, transform_input: bool) -> nn.Module:
    import torchvision

    options = {"aux_logits": False, "init_weights": False, "transform_input": transform_input}
    takes_them = name in ("googlenet", "inception_v3")
    network: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options if takes_them else {})
    first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    if channels == 1:
        first.in_channels, first.weight = 1, nn.Parameter(first.weight[:, :1].clone())
    return network


def _misfit(network: nn.Module, weights: Weights) -> dict[str, list[str]]:
    wanted = network.state_dict()
    found = {
        "missing": [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in without_auxiliary_heads(weights) if key not in wanted],
        "of another shape": [
            f"{key} is {tuple(weights[key].shape)}, not {tuple(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in weights and weights[key].shape != tensor.shape
        ],
    }
    return {kind: keys for kind, keys in found.items() if keys}
