"""Loads a model folder: timm's hub layout, with safetensors or ONNX, or Hugging Face's. Never unpickles."""

import contextlib
import importlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from uapforge.core.models import architectures, probes, state_dicts
from uapforge.core.models.classifier import Classifier, Network, assemble
from uapforge.core.models.state_dicts import Weights
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError, parsed, sample_of
from uapforge.files import archives
from uapforge.schemas.fields import Reference, Text
from uapforge.schemas.model_config import SOURCE_KEY, ModelConfig, Preprocessing

SHARD_INDEX = "model.safetensors.index.json"
_PROCESSOR = "preprocessor_config.json"
LAYOUT = (
    "a model is a folder with config.json and model.safetensors; "
    "`uapforge models add` and `models convert` make one from a checkpoint or an ONNX file"
)


def load_folder(name: str, path: Path) -> Classifier:
    """`path` may wrap the folder in others, as archives do."""
    configs = [file for file in archives.files_under(path) if file.name == "config.json"]
    depth = min((len(file.parts) for file in configs), default=0)
    folder, *others = [file.parent for file in configs if len(file.parts) == depth] or [path]
    if others:
        raise InputError(f"there are several models ({sample_of(f.name for f in (folder, *others))}); give one folder")
    values = read_json(folder / "config.json")
    if "model_type" in values:
        model: Classifier = _optional("huggingface").load(name, folder, values)
        return replace(model, save=partial(_save_pretrained, (folder / _PROCESSOR).read_bytes()))
    config = parsed(ModelConfig, values, "config.json")
    if config.architecture == "onnx":
        return cast(Classifier, _optional("onnx.loading").load(name, folder, config))
    return _load_weights(name, weights_files(folder), config, values)


def _load_weights(name: str, files: list[Path], config: ModelConfig, values: dict[str, object]) -> Classifier:
    tensors, notes = Weights(), dict[str, str]()
    for file in files:
        try:
            tensors |= safetensors.torch.load_file(file)
            with safetensors.safe_open(file, "pt") as opened:
                notes |= opened.metadata() or {}
        except safetensors.SafetensorError as error:
            raise InputError(f"{file.name} cannot be read: {error}") from error
    network, hashes = architectures.build(config, tensors), hashes_of(files)
    if architectures.is_timms(config) and config.pretrained_cfg.crop_pct:
        _check_against_timm(name, config.pretrained_cfg)
    identity = f"{''.join(hashes.values())}{config.architecture}{config.global_pool}{config.model_args}"
    own, model = network.state_dict(), assemble_as(config, name, network, identity, shipped(notes, hashes))
    translated = not architectures.without_auxiliary_heads(tensors).keys() <= own.keys()
    layout = dict.fromkeys(own) if translated else {key: None if key in own else tensors[key] for key in tensors}
    return replace(model, save=partial(save_weights, values, layout))


def save_weights(
    config: dict[str, object], layout: Mapping[str, Tensor | None], network: nn.Module, name: str, folder: Path
) -> Classifier:
    """`layout` has each key to write, with a tensor if the network has none, as for an auxiliary head."""
    own = network.state_dict()
    state_dicts.write({key: own[key] if kept is None else kept for key, kept in layout.items()}, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    return load_folder(name, folder)


def _save_pretrained(processor: bytes, network: Any, name: str, folder: Path) -> Classifier:
    network.save_pretrained(folder)
    (folder / _PROCESSOR).write_bytes(processor)
    return load_folder(name, folder)


def assemble_as(config: ModelConfig, name: str, network: Network, identity: str, files: dict[str, str]) -> Classifier:
    return assemble(
        name,
        network,
        config.pretrained_cfg,
        config.label_names,
        identity,
        files=files,
        task=config.task or (None if config.head_size else "embedding"),
        published_as_classifier=config.published_as_classifier,
        output=config.output,
    )


def _check_against_timm(name: str, preprocessing: Preprocessing) -> None:
    import timm

    mean, std = preprocessing.unit_mean_and_std()
    if preprocessing.channel_order == "bgr":  # which timm has no setting for
        return
    geometry = preprocessing.model_dump(include={"input_size", "crop_pct", "crop_mode", "interpolation"})
    theirs, photos = (
        timm.data.create_transform(mean=mean, std=std, **geometry),
        probes.photos(geometry["input_size"][1]),
    )
    expected = [theirs(photo.convert("L") if preprocessing.input_size[0] == 1 else photo) for photo in photos]
    if not probes.same_inputs(preprocessing, Transform.of(preprocessing), photos, expected):
        raise InputError(f"timm prepares images for {name} in a way that cannot be repeated here; send it as ONNX")


def weights_files(folder: Path) -> list[Path]:
    """`model.safetensors`, or the shards that its index lists."""
    index, names = folder / SHARD_INDEX, ["model.safetensors"]
    if not (folder / names[0]).is_file() and index.is_file():
        names = shards_in(index)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(f"{sample_of(missing)} is missing; {LAYOUT}")
    return [folder / name for name in names]


def shards_in(index: Path) -> list[str]:
    listed = read_json(index).get("weight_map")
    names = sorted({str(name) for name in listed.values()}) if isinstance(listed, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*\.safetensors", name) for name in names):
        raise InputError(f"{index.name} must list .safetensors files beside it under weight_map")
    return names


def hashes_of(files: Sequence[Path]) -> dict[str, str]:
    return {file.name: archives.sha256_of(file) for file in files}


def shipped(notes: Mapping[str, str], hashes: dict[str, str]) -> dict[str, str]:
    """Of the file that these were converted from, where their metadata `notes` name one."""
    with contextlib.suppress(KeyError, ValidationError):
        return TypeAdapter(dict[Reference, Text]).validate_json(notes[SOURCE_KEY])
    return hashes


def read_json(path: Path) -> dict[str, object]:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path.name} is missing; {LAYOUT}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path.name} must hold a JSON object")
    return values


def _optional(module: str) -> ModuleType:
    """A loader that needs the extra of its name."""
    extra = module.partition(".")[0]
    try:
        return importlib.import_module(f"uapforge.core.models.{module}")
    except ImportError as error:
        raise InputError(f"this model needs uapforge's `{extra}` extra where jobs run: {error}") from error
