"""Random views of the training images. Any view will do, since the original model answers for that very view."""

import torch
from torch import Tensor
from torch.nn import functional


def augmented(images: Tensor, crop: int, generator: torch.Generator) -> Tensor:
    """Of N×C×H×W images in [0, 1]. They are cropped to that side, or with 0 keep their size."""
    views = _recoloured(_warped(_shifted_and_flipped(images, crop, generator), generator), generator)
    return views.clamp(0, 1).contiguous(memory_format=torch.channels_last)


def _shifted_and_flipped(images: Tensor, crop: int, generator: torch.Generator) -> Tensor:
    height, width = (crop, crop) if crop else images.shape[2:]
    canvas = images if crop else functional.pad(images, (min(height, width) // 8,) * 4, "reflect")
    counts = canvas.shape[2] - height + 1, canvas.shape[3] - width + 1, 2
    draws = (torch.randint(count, (len(images),), generator=generator).tolist() for count in counts)
    views = []
    for image, top, left, flipped in zip(canvas, *draws, strict=True):
        view = image[:, top : top + height, left : left + width]
        views.append(view.flip(2) if flipped else view)
    return torch.stack(views)


def _warped(images: Tensor, generator: torch.Generator) -> Tensor:
    """A quarter stay as they are, since resampling softens the fine detail that δ has to be told from."""
    matrices = torch.eye(2, 3).to(images) + functional.pad(0.2 * _uniform(images, generator, 2, 2), (0, 1))
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    warped = functional.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    return torch.where(_uniform(images, generator, 1, 1, 1) < 0.5, warped, images)


def _recoloured(images: Tensor, generator: torch.Generator) -> Tensor:
    means = images.mean((2, 3), keepdim=True)
    contrast, brightness, tint = (_uniform(images, generator, count, 1, 1) for count in (1, 1, images.shape[1]))
    return means + (images - means) * (1.1 + 0.3 * contrast) + 0.1 * brightness + 0.05 * tint


def _uniform(images: Tensor, generator: torch.Generator, *shape: int) -> Tensor:
    """In [−1, 1], of that shape for each image."""
    return (2 * torch.rand(len(images), *shape, generator=generator) - 1).to(images.device)
