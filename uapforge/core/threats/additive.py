"""The additive threat: δ is added to every image, and lies in an L∞ ball cut by an L2 ball."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from uapforge.core.threats import eight_bit, patterns
from uapforge.core.threats.threat import Shape
from uapforge.files.perturbations import Delta, Keys, Pixels, levels_of
from uapforge.schemas.fields import LEVEL, levels_within
from uapforge.schemas.options import Norm


@dataclass(frozen=True)
class Additive:
    shape: Shape
    peak: float
    """The largest entry, a whole number of levels."""
    scale: float
    """The largest root mean square: L2 per pixel, so that it bounds a tile as it does the whole."""
    extent: ClassVar[int] = 0
    neutral: ClassVar[float] = 0

    @classmethod
    def within(cls, shape: Shape, norm: Norm, xi: float, min_psnr: float | None = None) -> "Additive":
        peak = levels_within(xi) * LEVEL
        rms = xi / math.sqrt(math.prod(shape)) if norm == "l2" else peak
        # Clipping to [0, 1] can only shrink the error, so a δ within this holds the floor on any image.
        return cls(shape, peak, min(rms, peak, 10 ** (-min_psnr / 20) if min_psnr else peak))

    @classmethod
    def enclosing(cls, delta: Delta, norm: Norm) -> "Additive":
        """The smallest ball that holds a stored δ, so that its controls are of its own size."""
        if norm == "l2":
            return cls(delta.shape, 1, float(np.sqrt(np.mean(delta**2))))
        return cls(delta.shape, peak := float(np.abs(delta).max()), peak)

    @property
    def is_box(self) -> bool:
        return self.scale >= self.peak

    def apply(self, images: Tensor, delta: Tensor, keys: Keys | None = None) -> Tensor:
        return (images + tiled(delta, *images.shape[2:])).clamp(0, 1)

    def apply_8bit(self, images: Pixels, delta: Delta, keys: Keys) -> Pixels:
        return eight_bit.add(images, delta)

    def project(self, delta: Tensor) -> Tensor:
        delta = delta.clamp(-self.peak, self.peak)
        return delta if self.is_box else delta * (self.scale / _rms(delta).clamp_min(1e-12)).clamp(max=1)

    def quantise(self, delta: Tensor) -> Tensor:
        """Under an L2 bound, δ is scaled to the most that still fits once rounded.

        A δ of under half a level a pixel thus keeps its largest entries, where plain rounding would erase it.
        """
        delta, most = tiled(delta, *self.shape[1:]), round(self.peak * 255)
        if self.is_box:
            return (delta * 255).round().clamp(-most, most) / 255
        # A little fixed noise breaks the ties of a tile or a pattern, whose entries would all round alike.
        ties = torch.rand(delta.shape, generator=torch.Generator().manual_seed(0)).to(delta.device)
        direction = delta / _rms(delta).clamp_min(1e-12) * (1 + ties / 50)
        limit = (self.scale * 255) ** 2 * delta.numel() * (1 - 1e-6)

        def rounded(scale: float) -> Tensor:
            return (direction * scale).round().clamp(-most, most)

        low, high = 0.0, 2 * self.scale * 255 + 1
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (middle, high) if rounded(middle).double().square().sum() <= limit else (low, middle)
        return rounded(low) / 255

    def size_of(self, delta: Delta) -> dict[str, float]:
        levels = levels_of(delta)
        return {"linf": float(np.abs(levels).max() / 255), "l2": float(np.linalg.norm(levels / 255))}

    def noise(self, seed: int) -> Tensor:
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(seed)).sign() * self.scale

    def patterns(self, count: int) -> dict[str, Tensor]:
        return {pattern.name: pattern.signs(self.shape) * self.scale for pattern in patterns.BANK[:count]}


def _rms(delta: Tensor) -> Tensor:
    return delta.square().mean().sqrt()


def tiled(tile: Tensor, height: int, width: int) -> Tensor:
    """A C×h×w tile, or a batch of them, repeated to that size."""
    if tile.shape[-2:] == (height, width):
        return tile
    return tile.tile(-(-height // tile.shape[-2]), -(-width // tile.shape[-1]))[..., :height, :width]
