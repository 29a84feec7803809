"""Turns a training checkpoint into a model folder."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from uapforge.core.models import architectures, own_code, state_dicts
from uapforge.core.models.classifier import Classifier, assemble
from uapforge.core.models.folder import load_folder
from uapforge.core.models.probes import agree, probe_images
from uapforge.core.models.state_dicts import Weights
from uapforge.errors import InputError, parsed
from uapforge.files import archives
from uapforge.schemas.model_config import SOURCE_KEY, Description, ModelConfig

Loaded = tuple[ModelConfig, nn.Module]
_ODD_COUNT = 997
"""Of classes: no hidden layer is this wide, so whatever is, is the head."""


@dataclass(frozen=True)
class _Outline:
    """Where an architecture keeps what, since the order of a file's tensors says nothing."""

    parameters: list[str]
    modules: set[str]
    """At its top."""
    heads: list[str]
    stems: list[str]

    @classmethod
    def of(cls, architecture: str, config: ModelConfig) -> "_Outline":
        is_own = own_code.is_named_by(architecture)
        networks = [own_code.build(architecture, _ODD_COUNT)] if is_own else list(architectures.empty(config))
        named = [{state_dicts.unwrapped_name(k): p for k, p in network.named_parameters()} for network in networks]
        return cls(
            parameters=[key for each in named for key in each],
            modules={state_dicts.unwrapped_name(k).partition(".")[0] for each in networks for k in each.state_dict()},
            heads=[key for each in named for key, p in each.items() if p.shape[:1] == (_ODD_COUNT,)],
            stems=[next((k for k, p in each.items() if p.ndim == 4 and k.endswith("weight")), "") for each in named],
        )

    def channels(self, weights: Weights) -> int:
        return 1 if any(key in weights and weights[key].shape[1:2] == (1,) for key in self.stems) else 3


@torch.no_grad()
def convert(file: Path, folder: Path, architecture: str, given: Description) -> list[str]:
    """Gives the names of the tensors that were left out."""
    tensors, is_own = state_dicts.read(file), own_code.is_named_by(architecture)
    architecture, known = _known_preprocessing(architecture)
    if "transform_input" in given.model_args and "/" not in architecture:
        architecture = f"torchvision/{architecture}"  # timm has an Inception too, without that option
    if is_own and "input_size" not in given.preprocessing:
        raise InputError("a model's code does not record its input size; give --input-size")

    outline = _Outline.of(architecture, given.config("a checkpoint", architecture, known, 3, _ODD_COUNT))

    def load(weights: Weights) -> Loaded:
        headless = given.task == "embedding" and not is_own and weights.keys().isdisjoint(outline.heads)
        classes = 0 if headless else state_dicts.class_count(weights, outline.heads)
        config = given.config("a checkpoint", architecture, known, outline.channels(weights), classes)
        if not is_own:
            return config, _only_reading(config, weights)
        network = own_code.build(architecture, classes)
        own_names = {state_dicts.unwrapped_name(key): key for key in network.state_dict()}
        return config, architectures.loaded(architecture, network, {own_names.get(k, k): t for k, t in weights.items()})

    (config, network), left_out = _load_from(tensors, outline, given.weights, load)
    model = assemble(architecture, network, config.pretrained_cfg, config.label_names, "", output=config.output)
    model.check_output_is_clear()
    source = {SOURCE_KEY: json.dumps({file.name: archives.sha256_of(file)})}
    (_write_as_onnx if is_own else _write_weights)(model, config, folder, source)
    probes, written = probe_images(model.shape, 3), load_folder(architecture, folder)
    if not agree(written.reference(probes), model.reference(probes)):
        raise InputError(f"once converted, {architecture} does not give the logits that it gave before")
    return left_out


def _load_from(
    tensors: Weights, outline: _Outline, given: str | None, load: Callable[[Weights], Loaded]
) -> tuple[Loaded, list[str]]:
    prefix = state_dicts.choose(tensors, set(outline.parameters), given)
    inside = state_dicts.under(tensors, prefix)
    kept = {key: tensor for key, tensor in inside.items() if key.partition(".")[0] in outline.modules}
    try:
        loaded = load(kept or inside)
    except InputError:
        if len(kept) in (0, len(inside)):
            raise
        loaded, kept = load(inside), inside  # under older names, which timm translates
    left_out = {k: tensor for k, tensor in tensors.items() if not (k.startswith(prefix) and k[len(prefix) :] in kept)}
    if given is None:
        state_dicts.check_no_layer_is_lost(architectures.without_auxiliary_heads(left_out), prefix, kept)
    return loaded, list(left_out)


def _only_reading(config: ModelConfig, weights: Weights) -> nn.Module:
    """Weights that fit more than one network must give the same logits in each."""
    first, *others = architectures.readings(config, weights, resizing=False)
    takes_it = [network for network in (first, *others) if hasattr(network, "transform_input")]
    if "transform_input" in config.model_args and not takes_it:
        raise InputError("only torchvision's Inception and GoogLeNet have transform_input")
    if takes_it and "transform_input" not in config.model_args:
        raise InputError(
            f"{config.architecture} may rescale its input, and the weights do not record it. Give "
            "--transform-input if training began from torchvision's pretrained weights, or else --no-transform-input"
        )
    probes = probe_images(config.pretrained_cfg.input_size)
    with contextlib.suppress(RuntimeError):  # `assemble` names an input that it does not run on
        if any(not agree(other.eval()(probes), first.eval()(probes)) for other in others):
            name = config.architecture
            raise InputError(f"timm's and torchvision's {name} differ; give --arch timm/{name} or torchvision/{name}")
    return first


def _write_weights(model: Classifier, config: ModelConfig, folder: Path, source: dict[str, str]) -> None:
    state_dicts.write(model.reference.get_submodule("network").state_dict(), folder, source)
    config.write(folder)


def _write_as_onnx(model: Classifier, config: ModelConfig, folder: Path, source: dict[str, str]) -> None:
    own_code.export(model, folder / "model.onnx", source)
    kept = config.model_dump(exclude_unset=True, exclude={"output", "num_classes"})
    parsed(ModelConfig, kept | {"architecture": "onnx"}).write(folder)


def _known_preprocessing(architecture: str) -> tuple[str, dict[str, Any]]:
    """A tagged timm name, such as `resnet18.tv_in1k`, states the preprocessing; a bare one only a size."""
    name = architecture.removeprefix("timm/")
    if not timm.is_model(name):
        side = 32 if name.startswith("cifar_") else 224
        return architecture, {"input_size": (3, side, side)}
    if "." in name and name not in timm.list_pretrained():
        raise InputError(f"timm has no weights named {name!r}; give the architecture without the tag")
    stated = timm.models.get_pretrained_cfg(name).to_dict()
    keys = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
    return architecture.partition(".")[0], {key: stated[key] for key in (keys if "." in name else keys[:1])}
