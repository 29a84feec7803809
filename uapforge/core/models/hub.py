"""Pretrained models by name: `timm/…`, `torchvision/…`, or any other owner on the Hugging Face hub."""

import contextlib
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub
import timm
import torch
import torchvision
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

from uapforge import outages
from uapforge.core.models import probes
from uapforge.core.models.classifier import Classifier, assemble
from uapforge.core.models.folder import SHARD_INDEX, load_folder, read_json, save_weights, shards_in
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError, UapforgeError
from uapforge.files.cache import Cache
from uapforge.schemas.model_config import Preprocessing


def load_hub(name: str, cache: Cache) -> Classifier:
    owner, _, model = name.partition("/")
    if owner == "torchvision":
        return _load_torchvision(name, model, cache)
    repository = name
    if owner == "timm" and "." not in model:  # timm's default weights for this architecture
        repository = getattr(timm.models.get_pretrained_cfg(model), "hf_hub_id", None) or name
    download = partial(_download, cache, repository)
    config = download("config.json")
    _download_weights(repository, download)
    if "model_type" in read_json(config):
        download("preprocessor_config.json")
    return load_folder(name, config.parent)


def _download_weights(repository: str, download: Callable[[str], Path]) -> None:
    if not isinstance(huggingface_hub.try_to_load_from_cache(repository, SHARD_INDEX), str):
        try:
            download("model.safetensors")
            return
        except InputError as missing:
            try:
                download(SHARD_INDEX)
            except InputError:
                raise missing from None
    for shard in shards_in(download(SHARD_INDEX)):
        download(shard)


def _download(cache: Cache, repository: str, file: str) -> Path:
    """What is on disk is used without asking the hub, so that a name keeps its meaning between jobs."""
    kept = None
    try:
        with contextlib.suppress(EntryNotFoundError):
            kept = Path(huggingface_hub.hf_hub_download(repository, file, local_files_only=True))
        if kept and _is_whole(kept, cache):
            return kept
        revision = kept.parent.name if kept else None
        # A download tries for half a minute by itself, in which a worker could run other jobs. This asks once.
        with contextlib.suppress(OSError), outages.of("the model hub"):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, file, revision=revision))
        with outages.of("the model hub"):
            return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision, force_download=bool(kept)))
    except (HfHubHTTPError, HFValidationError, EntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"could not get {file} of {repository!r} from the hub ({cause}); check the name, or add the "
            "model from a folder",
            "model",
        ) from error


def _is_whole(file: Path, cache: Cache) -> bool:
    """The hub's cache names weights by their SHA-256."""
    if re.fullmatch(r"[0-9a-f]{64}", name := file.resolve().name):
        return cache.sha256_of(file) == name
    try:
        return file.suffix != ".json" or bool(read_json(file))
    except InputError:
        return False


def _load_torchvision(name: str, model: str, cache: Cache) -> Classifier:
    architecture, _, tag = model.partition(".")
    if architecture not in torchvision.models.list_models(torchvision.models):
        raise InputError(f"torchvision has no classifier named {architecture!r}", "model")
    choices = torchvision.models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise InputError(f"{architecture} has the weights {', '.join(choices)}, not {tag!r}", "model")
    file = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    load = partial(torchvision.models.get_model, architecture, weights=weights, progress=False)
    try:
        with outages.of("the model hub"):
            try:
                network = load()
            except (RuntimeError, EOFError, pickle.UnpicklingError):  # the file in torch's cache is damaged
                torch.hub.download_url_to_file(weights.url, str(file), progress=False)
                network = load()
    except OSError as error:
        raise UapforgeError(f"could not download {weights.url}: {error}") from error
    preset = weights.transforms()
    side = preset.crop_size[0]
    preprocessing = Preprocessing(
        input_size=(3, side, side),
        mean=preset.mean,
        std=preset.std,
        crop_pct=side / preset.resize_size[0],
        interpolation=preset.interpolation.value,
    )
    photos = probes.photos(side)
    if not probes.same_inputs(preprocessing, Transform.of(preprocessing), photos, [preset(photo) for photo in photos]):
        raise InputError(f"torchvision prepares images for {name} in a way that cannot be repeated here", "model")
    files = {file.name: cache.sha256_of(file)}
    loaded = assemble(name, network, preprocessing, [], weights.url, files=files, published_as_classifier=True)
    config: dict[str, object] = {
        "architecture": f"torchvision/{architecture}",
        "model_args": {"transform_input": True} if getattr(network, "transform_input", False) else {},
        "pretrained_cfg": preprocessing.model_dump(),
    }
    return replace(loaded, save=partial(save_weights, config, dict.fromkeys(network.state_dict())))
