"""The set that δ must lie in: an L∞ ball cut by an L2 ball, and at the end the 8-bit grid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uapforge.schemas.fields import LEVEL, levels_within
from uapforge.schemas.spec import JobSpec


@dataclass(frozen=True)
class Constraint:
    peak: float
    """The largest entry, a whole number of levels."""
    rms: float
    """The largest root mean square: L2 per pixel, so that it bounds a tile as it does the whole."""

    @classmethod
    def of(cls, spec: JobSpec, shape: tuple[int, int, int]) -> "Constraint":
        peak = levels_within(spec.xi) * LEVEL
        rms = spec.xi / math.sqrt(math.prod(shape)) if spec.norm == "l2" else peak
        # Clipping to [0, 1] can only shrink the error, so a δ within this holds the floor on any image.
        return cls(peak, min(rms, peak, 10 ** (-spec.min_psnr / 20) if spec.min_psnr else peak))

    @property
    def is_box(self) -> bool:
        return self.rms >= self.peak

    def project(self, delta: Tensor) -> Tensor:
        delta = delta.clamp(-self.peak, self.peak)
        return delta if self.is_box else delta * (self.rms / _rms(delta).clamp_min(1e-12)).clamp(max=1)

    def on_grid(self, delta: Tensor) -> Tensor:
        """δ in whole levels, inside the set.

        Under an L2 bound it is scaled to the most that still fits once rounded. A δ of under half a
        level a pixel thus keeps its largest entries, where plain rounding would erase it.
        """
        most = round(self.peak * 255)
        if self.is_box:
            return (delta * 255).round().clamp(-most, most) / 255
        # A little fixed noise breaks the ties of a tile or a pattern, whose entries would all round alike.
        ties = torch.rand(delta.shape, generator=torch.Generator().manual_seed(0)).to(delta.device)
        direction = delta / _rms(delta).clamp_min(1e-12) * (1 + ties / 50)
        limit = (self.rms * 255) ** 2 * delta.numel() * (1 - 1e-6)

        def rounded(scale: float) -> Tensor:
            return (direction * scale).round().clamp(-most, most)

        low, high = 0.0, 2 * self.rms * 255 + 1
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (middle, high) if rounded(middle).double().square().sum() <= limit else (low, middle)
        return rounded(low) / 255


def _rms(delta: Tensor) -> Tensor:
    return delta.square().mean().sqrt()


def spread(tile: Tensor, height: int, width: int) -> Tensor:
    """A C×h×w tile repeated to C×height×width."""
    if tile.shape[1:] == (height, width):
        return tile
    return tile.repeat(1, -(-height // tile.shape[1]), -(-width // tile.shape[2]))[:, :height, :width]
