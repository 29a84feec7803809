"""Arrays in files: .npy, the members of an .npz, and CIFAR-10's binary batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uapforge import limits
from uapforge.datasets import labels, splits
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Item
from uapforge.datasets.labels import Labelling
from uapforge.datasets.readers import arrays
from uapforge.errors import InputError

_IMAGE_KEYS = ("images", "x", "image", "imgs", "data", "inputs", "arr0")
_LABEL_KEYS = ("y", "arr1")
"""Beside the usual names of a column. In a table, `y` may as well be a coordinate."""
_CLASS_KEYS = ("classes", "classnames", "labelnames")
_CIFAR_RECORD = 1 + 3 * 32 * 32


def _key(file: Entry) -> str:
    return splits.plain(splits.without_split(file.stem))


def _load(file: Entry) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(file.path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{file.name} is not a plain array of numbers or strings: {error}") from error
    return array


def says_images(file: Entry) -> bool:
    return _key(file) in _IMAGE_KEYS


def image_count(file: Entry) -> int:
    """0 for an array of something else. One that is named as images counts, so that its fault is told."""
    try:
        array = _load(file)
    except InputError:
        return int(says_images(file))
    if says_images(file):
        return max(1, len(np.atleast_1d(array)))
    return len(array) if arrays.are_images(array) else 0


def read_npy_files(files: Sequence[Entry], others: Sequence[Entry], account: Account) -> Iterator[Item]:
    """`files` are the images, an array a split; `others` may be their labels and class names."""
    files = _of_chosen_split(files, account)
    limits.check_image_count(sum(map(image_count, files)))
    for file in files:
        images, split = _load(file), splits.split_in(file.name)
        if not arrays.are_images(images):
            raise InputError(f"{file.name} must be N×H×W×C, N×C×H×W or N×H×W numbers, not {images.shape}")
        near = [other for other in others if not split or splits.split_in(other.name) in (None, split)]
        beside = [other for other in near if other.folders == file.folders]
        names = next((other for other in (*beside, *near) if _holds_class_names(other, len(images))), None)
        found = {other: _labelling(other, len(images), bool(beside)) for other in beside or near if other != names}
        chosen = labels.choose_labels([each for each in found.values() if each], account)
        account.settled.update(other for other, each in found.items() if each)
        classes = None
        if names:
            account.settled.add(names)
            classes = arrays.texts(_load(names))
        yield from arrays.read_arrays(images, chosen.labels if chosen else None, classes, f"{file.name} row")


def _holds_class_names(file: Entry, images: int) -> bool:
    """Each once: an array with a name for every image holds labels."""
    if _key(file) not in _CLASS_KEYS or (names := _load(file)).dtype.kind not in "US":
        return False
    return len(names) != images or len(np.unique(names)) == images


def _labelling(file: Entry, count: int, beside_images: bool) -> Labelling | None:
    name = "label" if _key(file) in _LABEL_KEYS else _key(file)
    try:
        found = labels.of_column(name, arrays.flat_labels(_load(file), count))
    except InputError as error:
        if not labels.says_labels(name):
            return None
        found = replace(labels.of_column(name, []), fault=f"{file.name}: {error}")
    return replace(found, name=file.name.removesuffix(".npy"), sure=found.sure and beside_images)


def _of_chosen_split(files: Sequence[Entry], account: Account) -> list[Entry]:
    account.settled.update(files)
    return list(compress(files, splits.in_chosen_split([splits.split_in(f.name) for f in files], "arrays", account)))


def cifar_count(file: Entry) -> int:
    """0 unless its size is that of whole records."""
    count, rest = divmod(file.path.stat().st_size, _CIFAR_RECORD)
    return 0 if rest else count


def read_cifar_batches(files: Sequence[Entry], names: Entry | None, account: Account) -> Iterator[Item]:
    """CIFAR-10's binary release: a label byte, then three planes of 32×32."""
    classes = None
    if names:
        account.settled.add(names)
        classes = names.path.read_text(errors="replace").split()
    for file in _of_chosen_split(files, account):
        records = np.memmap(file.path, np.uint8, "r").reshape(-1, _CIFAR_RECORD)
        chosen = labels.choose_labels([labels.of_column("labels", records[:, 0].tolist())], account)
        images = records[:, 1:].reshape(-1, 3, 32, 32)
        yield from arrays.read_arrays(images, chosen.labels if chosen else None, classes, f"{file.name} row")
