"""Fixed inputs, on which one form of a model is checked against another."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from uapforge.datasets.pictures import Transform
from uapforge.schemas.model_config import Preprocessing

_LEVELS_APART = 1.5
"""On average. Two libraries' filters round differently; a crop that is one pixel off differs by several."""


def probe_images(shape: tuple[int, int, int], count: int = 2) -> Tensor:
    """Fixed noise."""
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))


def agree(one: Tensor, other: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether two sets of outputs differ by no more than a share of their size."""
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * other.norm())


def photo(width: int, height: int) -> Image.Image:
    """With detail at every eighth pixel, so that a shift or another filter shows."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def photos(side: int) -> list[Image.Image]:
    """A very wide and a tall one, larger than `side`, with margins that do not halve evenly."""
    return [photo(side * 5 + 3, side * 5 // 4), photo(side * 5 // 4 + 1, side * 3 // 2 + 2)]


def same_inputs(
    preprocessing: Preprocessing, transform: Transform, pictures: Sequence[Image.Image], expected: Sequence[Tensor]
) -> bool:
    """Whether our way from each picture to the network's input gives what the model's own library does."""
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in preprocessing.unit_mean_and_std())
    for picture, theirs in zip(pictures, expected, strict=True):
        ours = torch.tensor(transform(picture)).flip([0] if preprocessing.channel_order == "bgr" else [])
        if ours.shape != theirs.shape or not ((theirs * std + mean) * 255 - ours).abs().mean() <= _LEVELS_APART:
            return False
    return True
