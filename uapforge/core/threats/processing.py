"""What a pipeline may do to an image before the model sees it: the real thing to score, and a gradient to fit."""

import functools
import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from uapforge.core.threats import jpeg
from uapforge.files.perturbations import Keys, Pixels, picture_of, pixels_of
from uapforge.schemas.options import Processing

_IRRATIONAL = np.array([0.7548776662, 0.5698402910])
"""Their multiples modulo 1 cover a square evenly (Roberts 2018)."""


def process(images: Pixels, processing: Processing, keys: Keys) -> Pixels:
    """N×C×H×W images as Pillow leaves them."""
    if processing == Processing():
        return images
    pictures = map(picture_of, images)
    return np.stack([pixels_of(_real(picture, processing, key)) for picture, key in zip(pictures, keys, strict=True)])


def process_with_gradients(images: Tensor, processing: Processing) -> Tensor:
    """The same values for images in [0, 1], with the gradient of a smooth likeness (BPDA, Athalye et al. 2018)."""
    if processing == Processing():
        return images
    pixels = (images.detach() * 255).round().byte().cpu().numpy()
    # A step meets new settings each time. Passes that are compared with each other meet the same ones.
    keys = np.arange(len(pixels)) + images.requires_grad * int(pixels[0].sum())
    real = torch.empty_like(images).copy_(torch.from_numpy(process(pixels, processing, keys))) / 255
    if not images.requires_grad:
        return real
    smooth = _smooth(images, [_scale_and_quality(processing, key) for key in keys.tolist()])
    return real + (smooth - smooth.detach())


def _scale_and_quality(processing: Processing, key: int) -> tuple[float, int]:
    """0 for a step that is left out."""
    ranges, shares = (processing.resize, processing.jpeg_quality), key * _IRRATIONAL % 1
    scale, quality = (
        given[0] + share * (given[1] - given[0]) if isinstance(given, tuple) else given or 0
        for given, share in zip(ranges, shares, strict=True)
    )
    return scale, round(quality)


def _scaled(size: tuple[int, ...], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@functools.cache
def _levels(bits: int) -> list[int]:
    """What each 8-bit value becomes."""
    spacing = 255 / (2**bits - 1)
    return [round(round(value / spacing) * spacing) for value in range(256)]


def _real(picture: Image.Image, processing: Processing, key: int) -> Image.Image:
    scale, quality = _scale_and_quality(processing, key)
    for size in (_scaled(picture.size, scale), picture.size) if scale else ():
        picture = picture.resize(size, Image.Resampling.BILINEAR)
    if processing.bit_depth:
        picture = picture.point(_levels(processing.bit_depth) * len(picture.getbands()))
    if quality:
        buffer = io.BytesIO()
        picture.save(buffer, "JPEG", quality=quality)
        picture = Image.open(buffer)
    return picture


def _smooth(images: Tensor, settings: list[tuple[float, int]]) -> Tensor:
    """`settings` has each image's scale and quality. The gradient passes straight through a lower bit depth."""
    scales, qualities = zip(*settings, strict=True)
    parts = images.split(1 if len(set(scales)) > 1 else len(images))
    images = torch.cat([_resized(part, scale) for part, scale in zip(parts, scales, strict=False)])
    return jpeg.smooth(images, list(qualities)) if qualities[0] else images


def _resized(images: Tensor, scale: float) -> Tensor:
    for size in (_scaled(images.shape[2:], scale), images.shape[2:]) if scale else ():
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return images
