"""The gradient of a batch's loss, estimated by forward passes alone: an evolution strategy with antithetic pairs."""

import torch
from torch import Tensor

from uapforge.core.attacks.schedule import Step
from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.priors.sampler import Batch
from uapforge.core.runtime import batching
from uapforge.core.snapshots import Stateful
from uapforge.schemas.options import LossName

_SPREAD = 0.5
"""Of a pair around δ, as a multiple of the threat's scale."""


class Search(Stateful):
    """Each image tries one random direction, both ways."""

    STATE = ("generator",)

    def __init__(self, samples: FittingSet, loss: LossName, seed: int) -> None:
        self.samples, self.problem, self.loss = samples, samples.problem, loss
        self.generator = torch.Generator().manual_seed(seed)
        samples.outputs_under(None)  # now, so that the budget knows what each step will cost

    def gradient(self, delta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """As `Objective.gradient`. Losses and margins are the means of each pair."""
        problem, goal, threat = self.problem, self.problem.goal, self.problem.threat
        directions = torch.randn(len(batch.ids), *delta.shape, generator=self.generator).to(batch.ids.device)
        centre, offsets = delta.to(batch.ids.device) * step.delta_scale, directions * _SPREAD * threat.scale
        images = batching.to_float(self.samples.pixels(batch.ids))
        pairs = torch.cat([threat.apply(images, centre + offsets), threat.apply(images, centre - offsets)])
        losses, margins = [], []
        for network, clean in zip(problem.networks, self.samples.clean(batch.ids).repeat(1, 2, 1), strict=True):
            outputs = batching.forward(network, pairs, problem.cost)
            losses.append(goal.loss(self.loss, outputs, clean).nan_to_num(0, 0, 0).view(2, -1))
            margins.append(goal.margins(outputs, clean).view(2, -1))
        plus, minus = torch.stack(losses).sum(0)
        gradient = torch.einsum("n,nchw->chw", (plus - minus) * batch.weights, directions)
        return gradient.to(delta.device), losses[0].mean(0), margins[0].mean(0)
