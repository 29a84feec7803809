"""Images and labels held as arrays, in any of the usual layouts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uapforge import limits
from uapforge.datasets.items import Item
from uapforge.datasets.labels import Label, labelled
from uapforge.datasets.tags import Tags
from uapforge.errors import InputError

_ROUNDING_ERROR = 1e-4
_CHANNELS = (1, 3, 4)


def are_images(array: NDArray[Any]) -> bool:
    """By its shape. H×W×3 is one image, not a stack of narrow grey ones."""
    if array.ndim == 3:
        return array.shape[2] not in _CHANNELS and array.shape[1] > 1
    return array.ndim == 4 and (array.shape[1] in _CHANNELS or array.shape[3] in _CHANNELS)


def read_arrays(
    images: NDArray[Any],
    labels: Sequence[Label] | None = None,
    classes: Sequence[str] | None = None,
    name: str = "row",
    first: int = 0,
) -> Iterator[Item]:
    """Images as NHWC, NCHW or NHW, uint8 or in [0, 1]. Each is called `name` and its number, from `first`."""
    images = _channels_last(images)
    limits.check_image_count(len(images))
    scale = _scale_to_levels(images)
    for row, (image, label) in enumerate(zip(images, labels or [None] * len(images), strict=True), first):
        if image.dtype != np.uint8:
            image = np.rint(image.astype(np.float32) * scale).clip(0, 255).astype(np.uint8)
        yield labelled(f"{name} {row}", image, label, classes)


def _channels_last(images: NDArray[Any]) -> NDArray[Any]:
    if images.size and images.ndim == 3:
        return images[..., None]
    if images.size and images.ndim == 4:
        if images.shape[3] in _CHANNELS:
            return images
        if images.shape[1] in _CHANNELS:
            return images.transpose(0, 2, 3, 1)
    raise InputError(f"images must be N×H×W×C, N×C×H×W or N×H×W with 1, 3 or 4 channels, not {images.shape}")


def _scale_to_levels(images: NDArray[Any]) -> float:
    if images.dtype.kind not in "fiub":
        raise InputError(f"images must be numbers, not {images.dtype}")
    if images.dtype == np.uint8:
        return 1
    low, high = float(images.min()), float(images.max())
    if images.dtype.kind in "fb":
        if low >= -_ROUNDING_ERROR and high <= 1 + _ROUNDING_ERROR:
            return 255
        remedy = "save them as uint8" if low >= 0 and high > 10 else "save them before normalisation"
        raise InputError(f"float images must lie in [0, 1], but these span [{low:.4g}, {high:.4g}]; {remedy}")
    if low >= 0 and high <= 255:
        return 1
    if images.dtype == np.uint16:
        return 1 / 257
    raise InputError(f"integer images must lie in [0, 255], but these span [{low:g}, {high:g}]")


def texts(array: NDArray[Any]) -> list[str]:
    return [each.decode(errors="replace") if isinstance(each, bytes) else each for each in array.ravel().tolist()]


def flat_labels(labels: NDArray[Any], count: int) -> list[Label]:
    """From indices, N×1, one-hot or multi-hot rows, or names."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "fiub":
        if np.allclose(labels.sum(1), 1, atol=1e-2):
            labels = labels.argmax(1)
        elif not np.isin(labels, (0, 1)).all():
            raise InputError("labels with several columns must be one-hot, or for tags, nothing but 0 and 1")
        elif len(labels) == count:
            return [Tags.of_row(row).label() for row in labels.tolist()]
    if labels.size != count:
        raise InputError(f"there are {count:,} images, but labels of shape {labels.shape}; give one row an image")
    labels = labels.reshape(count)
    if labels.dtype.kind in "US":
        return list(texts(labels))
    if labels.dtype.kind not in "fiub" or not np.all(np.isfinite(labels) & (labels % 1 == 0)):
        raise InputError("labels must be whole numbers, one-hot rows or class names")
    return list(labels.astype(np.int64).tolist())
