"""Attack a module and tensors that are already in memory, with no server."""

import copy
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from uapforge import perturbations
from uapforge.core.inputs import Inputs
from uapforge.core.models.classifier import Classifier, assemble
from uapforge.datasets import pictures
from uapforge.datasets.arrays import read_arrays
from uapforge.datasets.items import Item
from uapforge.datasets.pack import Dataset, pack_items
from uapforge.errors import InputError, parsed
from uapforge.local import load_local_model, run_local
from uapforge.model_config import Preprocessing
from uapforge.results import Outcome
from uapforge.settings import Settings
from uapforge.spec import JobSpec

Channels = float | Sequence[float]


def attack(
    model: nn.Module | str | os.PathLike[str],
    images: Any = None,
    labels: Any = None,
    *,
    eval_images: Any = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    input_size: tuple[int, int, int] | None = None,
    class_names: Sequence[str] = (),
    **fields: Any,
) -> Outcome:
    """Fit δ and score it on held-out images. `fields` are those of the job spec.

    `model` is a module, which is copied and never changed, or a model's name or folder. A module is
    given `(x − mean) / std` for x in [0, 1], by default x itself, at `input_size` (C×H×W) or else the
    first image's size. A name or folder brings its own of these three, and its own `class_names`.
    `images` and `eval_images` are a tensor or array, uint8 or in [0, 1]; a `Dataset` or `DataLoader`
    of images or (image, label) pairs; or a path.
    """
    if labels is not None and isinstance(images, DataLoader | str | os.PathLike):
        raise InputError("a DataLoader or a path brings its own labels; leave `labels` out")
    inputs = Inputs()
    for field, source, own_labels in (("dataset", images, labels), ("eval_dataset", eval_images, None)):
        if source is not None:
            fields[field] = os.fspath(source) if isinstance(source, str | os.PathLike) else field
            if not isinstance(source, str | os.PathLike):
                inputs.datasets[field] = dataset_of(source, own_labels)
    for field in ("perturbation", "start_from"):
        if isinstance(given := fields.get(field), Tensor | np.ndarray):
            inputs.perturbations[field], fields[field] = perturbations.checked(_array(given)), field
        elif given is not None:
            fields[field] = os.fspath(given)
    name = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    spec = parsed(JobSpec, fields | {"model": name})
    stated = {"input_size": input_size, "mean": mean, "std": std}
    stated = {field: value for field, value in stated.items() if value is not None}
    if isinstance(model, nn.Module):
        values = {"input_size": input_size or _shape_of(images), "mean": 0.0, "std": 1.0} | stated
        inputs.models[name] = _classifier(name, model, parsed(Preprocessing, values), class_names)
    elif stated or class_names:
        _check_own(load_local_model(name), stated, class_names)
    return run_local(spec, inputs)


def evaluate(
    model: nn.Module | str | os.PathLike[str], images: Any, delta: Any, labels: Any = None, **options: Any
) -> Outcome:
    """Score δ, an array or a file, on all of `images`. The rest is as for `attack`."""
    return attack(model, images, labels, perturbation=delta, **options)


def _check_own(model: Classifier, preprocessing: dict[str, Any], class_names: Sequence[str]) -> None:
    """A name or folder brings its own, so any other would be dropped without a word."""
    if class_names and not model.classes.are(class_names):
        raise InputError(f"{model.name} names its classes otherwise; leave `class_names` out, or pass a module")
    own = {"input_size": model.shape, "mean": model.reference.mean, "std": model.reference.std}
    for field, value in preprocessing.items():
        values, expected = _array(value).ravel(), _array(own[field]).ravel()
        if len(values) not in (1, len(expected)) or not np.allclose(values, expected):
            shown = ", ".join(f"{number:g}" for number in expected)
            raise InputError(f"{model.name} has its own {field} ({shown}); leave `{field}` out, or pass a module")


def _shape_of(images: Any) -> tuple[int, int, int]:
    if images is None or isinstance(images, str | os.PathLike | Iterator):
        raise InputError("give input_size=(C, H, W), as there is no image in memory to take it from")
    height, width, channels = np.shape(next(_items(images, None)).content)  # type: ignore[arg-type]
    return min(channels, 3), height, width


def _classifier(name: str, module: nn.Module, preprocessing: Preprocessing, names: Sequence[str]) -> Classifier:
    own = copy.deepcopy(module.module if isinstance(module, nn.DataParallel) else module)
    digest = hashlib.sha256(repr(own).encode())
    for tensor in itertools.chain(own.parameters(), own.buffers()):
        digest.update(_array(tensor).tobytes())
    return assemble(name, own, preprocessing, names, digest.hexdigest())


def _array(values: Any) -> np.typing.NDArray[Any]:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()  # type: ignore[no-any-return]
    if isinstance(values, Image.Image):
        return np.asarray(values if values.mode == "L" else pictures.flattened(values))
    return np.asarray(values)


def _items(source: Any, labels: Any) -> Iterator[Item]:
    if isinstance(source, Tensor | np.ndarray):
        yield from read_arrays(_array(source), None if labels is None else _array(labels))
        return
    if isinstance(source, tuple) and len(source) == 2 and _array(source[0]).ndim > _array(source[1]).ndim:
        yield from _items(*source)
        return
    batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    indexed = hasattr(source, "__getitem__") and not isinstance(source, IterableDataset)
    entries = (source[index] for index in range(len(source))) if indexed else source
    for number, entry in enumerate(entries):
        if isinstance(entry, dict):
            entry = (entry.get("image", entry.get("pixel_values")), entry.get("label", entry.get("labels")))
        image, label = (*entry, None)[:2] if isinstance(entry, tuple | list) else (entry, None)
        if labels is not None:
            label = labels[number]
        pixels, targets = (None if x is None else _array(x) if batched else _array(x)[None] for x in (image, label))
        if pixels is None:
            raise InputError("the dataset yields dictionaries without `image` or `pixel_values`")
        yield from read_arrays(pixels, targets)


def dataset_of(images: Any, labels: Any = None) -> Dataset:
    """Images in memory, in any form that `attack` takes, as a packed dataset."""
    with tempfile.TemporaryDirectory(dir=Settings().made_home()) as scratch:
        pack_items(_items(images, labels), Path(scratch, "pack"))
        return Dataset(Path(scratch, "pack"))  # its mapping outlives the file
