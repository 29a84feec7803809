"""Random views of the training images. Any view will do, since the original model answers for that very view."""

import torch
from torch import Tensor
from torch.nn import functional


def augmented(images: Tensor, crop: int, generator: torch.Generator) -> Tensor:
    """N×C×H×W, each flipped or not; and cropped to that side, or with 0 shifted by up to an eighth."""
    height, width = (crop, crop) if crop else images.shape[2:]
    canvas = images if crop else functional.pad(images, (min(height, width) // 8,) * 4, "reflect")
    counts = canvas.shape[2] - height + 1, canvas.shape[3] - width + 1, 2
    draws = (torch.randint(count, (len(images),), generator=generator).tolist() for count in counts)
    views = []
    for image, top, left, flipped in zip(canvas, *draws, strict=True):
        view = image[:, top : top + height, left : left + width]
        views.append(view.flip(2) if flipped else view)
    return torch.stack(views).contiguous(memory_format=torch.channels_last)
