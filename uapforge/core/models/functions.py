"""A caller's plain function from images to scores, as a network."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uapforge.core.models.classifier import Network


def network_of(function: Callable[[Tensor], Any]) -> Network:
    """It is handed a contiguous tensor on the CPU, which NumPy reads too, and may give any array back."""

    def network(images: Tensor) -> Tensor:
        scores = function(images.cpu().contiguous())
        return (scores if isinstance(scores, Tensor) else torch.tensor(np.asarray(scores))).float().to(images.device)

    return network
