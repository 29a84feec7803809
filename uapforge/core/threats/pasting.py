"""Where a patch lands on each image, and how it looks there.

One definition serves NumPy arrays, to score and to `apply` without torch, and tensors, to fit.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uapforge.files.perturbations import Delta, Keys, Pixels, inside_circle
from uapforge.schemas.fields import ends_of
from uapforge.schemas.patch import Patch

_IRRATIONAL = np.sqrt([2, 3, 5, 7, 11, 13])
"""Their multiples modulo 1 cover a cube evenly: one each for down, across, rotation, scale, brightness and blur."""
_BLUR_REACH = 3
"""In standard deviations."""
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Placements:
    """For each of N images, a square window of side n around the patch."""

    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    """N×n each."""
    sources: NDArray[np.int64]
    weights: Floats
    """N×k×n²: the k pixels of the flattened patch that each pixel of the window mixes, and how much of each."""
    brightness: Floats
    blur: Floats | None
    """N×n×n: a matrix that blurs along one axis."""

    @classmethod
    def of(cls, patch: Patch, side: int, height: int, width: int, keys: Keys, seed: int) -> "Placements":
        """They depend on each image's key and the seed alone."""
        shares = (keys[:, None] * _IRRATIONAL + np.random.default_rng(seed).random(6)) % 1
        ranges = (-patch.rotation, patch.rotation), *map(ends_of, (patch.scale, patch.brightness, patch.blur))
        degrees, scale, brightness, blur = (a + (b - a) * u for (a, b), u in zip(ranges, shares.T[2:], strict=True))
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        span = side * scale * (1 if patch.shape == "circle" else abs(cos) + abs(sin))
        window, (left, top, right, bottom) = min(extent(patch, side), height, width), patch.region

        def along(length: int, first: float, last: float, share: NDArray[Any]) -> tuple[NDArray[np.int64], Floats]:
            """The window's pixels, and how far each is from the patch's centre, which keeps the patch in the image."""
            half = np.minimum(span, length) / 2
            low, high = (np.clip(end * length, half, length - half) for end in (first, last))
            centre = np.rint(low + (high - low) * share - side / 2) + side / 2  # so that a plain patch is not resampled
            pixels = np.rint(centre - window / 2).clip(0, length - window).astype(np.int64)[:, None] + np.arange(window)
            return pixels, (pixels + 0.5 - centre[:, None]).astype(np.float32)

        (rows, down), (columns, across) = (
            along(height, top, bottom, shares[:, 0]),
            along(width, left, right, shares[:, 1]),
        )
        cos, sin = ((each / scale).astype(np.float32)[:, None, None] for each in (cos, sin))
        y = cos * down[:, :, None] + sin * across[:, None] + (side - 1) / 2
        x = cos * across[:, None] - sin * down[:, :, None] + (side - 1) / 2
        warped = bool(patch.rotation) or ranges[1] != (1, 1)
        sources, weights = _bilinear(y.reshape(len(keys), -1), x.reshape(len(keys), -1), side, warped)
        if patch.shape == "circle":
            weights *= inside_circle(side).ravel()[sources]
        blurs = _gaussians(blur, window) if any(ranges[3]) else None
        return cls(rows, columns, sources, weights, brightness.astype(np.float32), blurs)

    def paste(self, canvas: Any, patch: Any, convert: Callable[[Any], Any], take: Callable[..., Any]) -> None:
        """Onto N×C×H×W floats in [0, 1], in place. The patch is C×S×S, or there is one for each image.

        `convert` makes an array of the canvas's kind, and `take` is that kind's `take_along_axis`.
        """
        (count, side), channels, weights = self.rows.shape, canvas.shape[1], convert(self.weights)[:, None]
        flat = patch.reshape(-1, channels, patch.shape[-1] ** 2)
        lit = flat * convert(self.brightness)[:, None, None]
        # Not `clip`, whose gradient may be zero at its bounds: a pixel that reached black or white would stay there.
        lit = lit * ((lit >= 0) & (lit <= 1)) + (lit > 1)
        picked = take(lit, convert(self.sources).reshape(count, 1, -1), 2).reshape(count, channels, -1, side**2)
        colour, cover = (each.sum(2).reshape(count, -1, side, side) for each in (picked * weights, weights))
        if self.blur is not None:
            blur = convert(self.blur)[:, None]
            colour, cover = blur @ colour @ blur.mT, blur @ cover @ blur.mT
        indices = np.arange(count)[:, None, None, None], np.arange(channels)[:, None, None]
        window = tuple(map(convert, (*indices, self.rows[:, None, :, None], self.columns[:, None, None])))
        canvas[window] = canvas[window] * (1 - cover) + colour


def extent(patch: Patch, side: int) -> int:
    """The side of a square that holds the patch, however it is turned, scaled and blurred."""
    angle = math.radians(0 if patch.shape == "circle" else min(45, patch.rotation))
    span = side * ends_of(patch.scale)[1] * (math.cos(angle) + math.sin(angle))
    margin = _BLUR_REACH * ends_of(patch.blur)[1] + 2 * (bool(patch.rotation) or ends_of(patch.scale) != (1, 1))
    return math.ceil(span) + 2 * math.ceil(margin)


def paste_8bit(images: Pixels, delta: Delta, patch: Patch, keys: Keys, seed: int) -> Pixels:
    """N×C×H×W images with the patch on them, as they would be saved."""
    pasted = np.empty_like(images)
    for start in range(0, len(images), 16):  # to bound the memory of the floats
        rows = slice(start, start + 16)
        canvas = images[rows] / np.float32(255)
        placements = Placements.of(patch, delta.shape[-1], images.shape[2], images.shape[3], keys[rows], seed)
        placements.paste(canvas, delta[rows] if delta.ndim == 4 else delta, np.asarray, np.take_along_axis)
        pasted[rows] = np.rint(canvas * 255).clip(0, 255)
    return pasted


def _bilinear(y: Floats, x: Floats, side: int, between_pixels: bool) -> tuple[NDArray[np.int64], Floats]:
    """The `sources` and `weights` of N×n² points of the patch. What lies outside it has no weight."""
    sources, weights = [], []
    for below, beside in itertools.product(range(1 + between_pixels), repeat=2):
        row, column = np.floor(y) + below, np.floor(x) + beside
        inside = (row >= 0) & (row < side) & (column >= 0) & (column < side)
        sources.append(((row * side + column) * inside).astype(np.int64))
        weights.append((1 - abs(y - row)) * (1 - abs(x - column)) * inside)
    return np.stack(sources, 1), np.stack(weights, 1)


def _gaussians(deviations: Floats, side: int) -> Floats:
    distances = np.arange(side)[:, None] - np.arange(side)
    kernels = np.exp(-0.5 * (distances / np.maximum(deviations, 1e-3)[:, None, None]) ** 2)
    matrices: Floats = (kernels / kernels.sum(2, keepdims=True)).astype(np.float32)
    return matrices
