"""A caller's plain function from images to scores, as a network."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uapforge.core.models.classifier import Network
from uapforge.errors import InputError


def network_of(function: Callable[[Tensor], Any]) -> Network:
    """It is handed a contiguous tensor on the CPU, which NumPy reads too, and may give any array back."""

    def network(images: Tensor) -> Tensor:
        given = function(images.cpu().contiguous())
        scores = given if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
        if scores.numel() == len(images) and not scores.is_floating_point():
            raise InputError(
                "the function gives one whole number an image, not a score for each class; make it one-hot"
            )
        return scores.float().to(images.device)

    return network
