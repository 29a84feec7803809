"""Images that a Python caller has in memory: tensors, arrays, a `Dataset` or a `DataLoader`."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from uapforge.datasets import pictures
from uapforge.datasets.account import Account
from uapforge.datasets.choices import Choices
from uapforge.datasets.items import Item
from uapforge.datasets.labels import choose_labels, of_column
from uapforge.datasets.pack import Dataset, pack_items
from uapforge.datasets.readers.arrays import flat_labels, read_arrays
from uapforge.errors import InputError
from uapforge.settings import Settings

_IMAGE_KEYS = ("image", "pixel_values", "img")


def dataset_of(images: Any, labels: Any = None, choices: Choices | None = None) -> Dataset:
    if labels is not None and isinstance(images, DataLoader):
        raise InputError("a DataLoader brings its own labels; leave `labels` out")
    account = Account(choices or Choices())
    with tempfile.TemporaryDirectory(dir=Settings().made_home()) as scratch:
        pack_items(_items(images, labels, account), Path(scratch, "pack"), account)
        account.check_heeded()
        return Dataset(Path(scratch, "pack"))  # its mapping outlives the file


def shape_of(images: Any, choices: Choices) -> tuple[int, int, int]:
    """C×H×W of the first."""
    if images is None or isinstance(images, str | os.PathLike | Iterator):
        raise InputError("give input_size=(C, H, W), as there is no image in memory to take it from")
    account = Account(choices.model_copy(update={"labels_from": "none"}))
    height, width, channels = np.shape(next(_items(images, None, account)).content)  # type: ignore[arg-type]
    return min(channels, 3), height, width


def as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()  # type: ignore[no-any-return]
    if isinstance(values, Image.Image):
        return np.asarray(values if values.mode == "L" else pictures.flattened(values))
    return np.asarray(values)


def _items(source: Any, labels: Any, account: Account) -> Iterator[Item]:
    if isinstance(source, Tensor | np.ndarray):
        yield from _read(as_array(source), None if labels is None else as_array(labels), 0)
        return
    if isinstance(source, tuple) and len(source) == 2 and as_array(source[0]).ndim > as_array(source[1]).ndim:
        yield from _items(source[0], source[1], account)
        return
    batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    indexed = hasattr(source, "__getitem__") and not isinstance(source, IterableDataset)
    if labels is not None and indexed and len(labels) != len(source):
        raise InputError(f"there are {len(source):,} images, but {len(labels):,} labels")
    keys, count = None, 0
    for number, entry in enumerate((source[index] for index in range(len(source))) if indexed else source):
        if isinstance(entry, Mapping):
            keys = keys or _keys(entry, labels is None, account)
            entry = [entry.get(key) for key in keys]
        image, label = (*entry, None)[:2] if isinstance(entry, tuple | list) else (entry, None)
        if labels is not None:
            label = labels[number]
        pixels, targets = (None if x is None else as_array(x) if batched else as_array(x)[None] for x in (image, label))
        if pixels is None:
            raise InputError(f"entry {number} of the dataset has no image")
        yield from _read(pixels, targets, count)
        count += len(pixels)


def _read(images: NDArray[Any], labels: NDArray[Any] | None, first: int) -> Iterator[Item]:
    return read_arrays(images, None if labels is None else flat_labels(labels, len(images)), first=first)


def _keys(entry: Mapping[str, Any], with_labels: bool, account: Account) -> tuple[str, str | None]:
    """Of the image and the label, in a dataset of dictionaries."""
    evident = next((key for key in _IMAGE_KEYS if key in entry), None)
    image = account.choose("images_from", dict.fromkeys(entry, ()), evident, "nothing says which key holds the image")
    others = [key for key in entry if key not in (image, *_IMAGE_KEYS) and with_labels]
    chosen = choose_labels([of_column(key, []) for key in others], account)
    return image, chosen.name if chosen else None
