"""What an attack is given. It does not hold the scored images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uapforge.core.cost import CostCounter
from uapforge.core.models.classifier import Network
from uapforge.core.runtime import batching
from uapforge.core.runtime.fast_network import FastNetwork
from uapforge.core.tasks.task import Goal
from uapforge.core.threats.threat import Shape, Threat
from uapforge.schemas.results import GradientSource
from uapforge.schemas.tasks import TaskName

_LARGE_FROM_SIDE = 128


def is_large(shape: Shape) -> bool:
    """Whether images are photos, on which every pass counts, and not thumbnails."""
    return min(shape[1:]) >= _LARGE_FROM_SIDE


@dataclass(frozen=True)
class Problem:
    networks: list[FastNetwork]
    """What δ is fitted on, behind any processing. Priors and the curve go by the first."""
    subjects: list[FastNetwork]
    """What it is meant to fool: the same, unless another model stands in for the first."""
    gradients_from: GradientSource
    draws: int
    """How many passes a clean output is the mean of: more than one for a random model."""
    prior_networks: list[FastNetwork]
    """Models that only the `ensemble` prior runs."""
    output_count: int
    """How many outputs the attacked models give for an image."""
    task: TaskName
    goal: Goal
    threat: Threat
    images: Tensor
    """The fitting images: N×C×H×W uint8 on the device, in random order."""
    validation: Tensor
    """Other images, in the same form, that show when to stop. There may be none."""
    start: Tensor | None
    """A stored δ to begin at."""
    cost: CostCounter

    @property
    def shape(self) -> Shape:
        channels, height, width = self.images.shape[1:]
        return channels, height, width

    def fallbacks(self) -> dict[str, dict[str, str]]:
        """By model, the speed tricks that it has gone without, and why."""
        return {each.name: each.fallbacks for each in self.networks + self.prior_networks if each.fallbacks}

    def forward(self, images: Tensor, delta: Tensor | None = None, network: Network | None = None) -> Tensor:
        """The outputs under δ, if there is one, of `network` or else the first of `networks`. Counts the passes."""
        run = network or self.networks[0]
        if delta is None:
            return torch.stack([batching.forward(run, images, self.cost) for _ in range(self.draws)]).mean(0)
        on_device = delta.to(images.device)
        return batching.forward(lambda chunk: run(self.threat.apply(chunk, on_device)), images, self.cost)
