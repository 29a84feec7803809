"""What a descent's first steps reward beside the loss: two effects of δ that all images share.

The loss pulls each image toward its own nearest boundary, so the gradient of a small batch is mostly noise. A shared
effect shows in a few images. Each reward follows what δ does already, and fades.
"""

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.core.setting import Dials
from uapforge.core.state import Stateful

_SWELL_ON_TRUST = 3
"""Steps. Every δ starts by weakening the features."""


class Rewards(Stateful):
    STATE = ("growth", "drift")

    def __init__(self, classes: int, device: torch.device) -> None:
        self.growth = torch.zeros((), device=device)
        """Of the features' log energy under δ, over the last few batches."""
        self.drift = torch.zeros(classes, device=device)
        """Of each class's probability, likewise."""

    def weights(self, dials: Dials, step: int) -> tuple[Tensor, Tensor]:
        """For the log energy, and for each class's log probability."""
        swell = dials.swell * ((self.growth > 0) | (step < _SWELL_ON_TRUST))
        favourite = functional.one_hot(self.drift.argmax(), len(self.drift))
        return swell, favourite * (dials.herd if step else 0.0)

    def observe(self, growth: Tensor, drift: Tensor) -> None:
        self.growth, self.drift = self.growth.lerp(growth.mean(), 0.6), self.drift.lerp(drift.mean(0), 0.3)
