"""Everything that stays fixed while δ is fitted."""

from dataclasses import dataclass

from torch import Tensor

from uapforge.core.constraint import Constraint
from uapforge.core.losses import Goal
from uapforge.core.meter import Meter
from uapforge.core.models.classifier import Logits
from uapforge.schemas.spec import JobSpec


@dataclass(frozen=True)
class Task:
    spec: JobSpec
    networks: list[Logits]
    """The attacked models, tuned. Priors, races and the curve go by the first."""
    advisers: list[Logits]
    """The other models of an `ensemble` prior."""
    images: Tensor
    """The fitting images: N×C×H×W uint8 on the device, in random order."""
    classes: int
    goal: Goal
    constraint: Constraint
    meter: Meter

    @property
    def shape(self) -> tuple[int, int, int]:
        channels, height, width = self.images.shape[1:]
        return channels, height, width
