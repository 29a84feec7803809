"""The patch threat (Brown et al. 2017): δ is a small picture that replaces a part of every image."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from uapforge.core.threats import pasting
from uapforge.core.threats.threat import Shape
from uapforge.files.perturbations import Delta, Keys, Pixels, inside_circle
from uapforge.schemas.patch import Patch


@dataclass(frozen=True)
class Pasted:
    shape: Shape
    options: Patch
    image_pixels: int
    seed: int
    """Of the placements."""
    neutral: ClassVar[float] = 0.5
    scale: ClassVar[float] = 0.5
    is_box: ClassVar[bool] = True

    @property
    def extent(self) -> int:
        return pasting.extent(self.options, self.shape[-1])

    def apply(self, images: Tensor, delta: Tensor, keys: Keys | None = None) -> Tensor:
        if keys is None:
            # Each step has another δ, and so new placements. Passes that are compared with each other share theirs.
            keys = (_levels(images).sum((1, 2, 3)) + _levels(delta).sum() * delta.requires_grad).cpu().numpy()
        placements = pasting.Placements.of(
            self.options, self.shape[-1], images.shape[2], images.shape[3], keys, self.seed
        )
        canvas = images.clone()
        placements.paste(canvas, delta, partial(torch.as_tensor, device=images.device), torch.take_along_dim)
        return canvas

    def apply_8bit(self, images: Pixels, delta: Delta, keys: Keys) -> Pixels:
        return pasting.paste_8bit(images, delta, self.options, keys, self.seed)

    def project(self, delta: Tensor) -> Tensor:
        return delta.clamp(0, 1)

    def quantise(self, delta: Tensor) -> Tensor:
        """A circle's corners are white, like the paper that it is cut from."""
        if self.options.shape == "circle":
            delta = delta.where(torch.from_numpy(inside_circle(self.shape[-1])).to(delta.device), 1)
        return _levels(self.project(delta)) / 255

    def size_of(self, delta: Delta) -> dict[str, float]:
        return {"patch_area": self.options.fill * self.shape[-1] ** 2 / self.image_pixels}

    def noise(self, seed: int) -> Tensor:
        return torch.rand(self.shape, generator=torch.Generator().manual_seed(seed))

    def patterns(self, count: int) -> dict[str, Tensor]:
        return {"grey patch": torch.full(self.shape, self.neutral)}


def _levels(values: Tensor) -> Tensor:
    return (values.detach() * 255).round().int()
