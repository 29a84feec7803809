"""The gradient of a batch's loss with respect to δ, accumulated over chunks and models."""

import math
from functools import partial

import torch
from torch import Tensor

from uapforge.core.attacks.schedule import Step
from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.priors.sampler import Batch
from uapforge.core.runtime import batching
from uapforge.core.snapshots import Stateful
from uapforge.schemas.options import LossName

_FEATURE_STEPS_ON_TRUST = 3
"""Every δ starts by weakening the features."""


class Objective(Stateful):
    """The goal's loss, less a step's `feature_weight` times what δ adds to the log energy of the pooled features.

    Some networks are fooled by features that δ makes stronger than the image's own, and others by weaker ones. On the
    second kind the feature loss leads astray, so it counts only while δ does raise that energy.
    """

    STATE = ("energy_gain",)

    def __init__(self, samples: FittingSet, loss: LossName, micro_batch: int | None, margin_share: float) -> None:
        self.samples, self.problem, self.loss, self.margin_share = samples, samples.problem, loss, margin_share
        self.share = 1.0
        """Of a whole image, that a patch's crop stands for."""
        if self.problem.threat.extent:
            self.share = math.prod(samples.size) / math.prod(self.problem.shape[1:])
        self.chunks = batching.Chunks(micro_batch or batching.chunk_size(samples.size, samples.ids.is_cuda))
        graphs = [network.cuda_graph(under_patch=bool(self.problem.threat.extent)) for network in self.problem.networks]
        self.graph = graphs[0] if all(graphs) else None
        self.energy_gain = torch.zeros((), device=samples.ids.device)
        """Over the last few batches."""

    def gradient(self, delta: Tensor, batch: Batch, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient on δ's device; then each sample's loss and margin under the first model."""
        feature_weight = step.feature_weight * ((self.energy_gain > 0) | (step.number < _FEATURE_STEPS_ON_TRUST))
        scaled = (delta * step.delta_scale).to(batch.ids.device)
        inputs = (scaled, batch.ids, batch.weights, feature_weight)  # all tensors, as a CUDA graph needs
        results = self.graph(self._gradient, *inputs) if self.graph else self._gradient(*inputs)
        gradient, broken, losses, margins, gains = results
        self.energy_gain = self.energy_gain.lerp(gains.mean(), 0.6)
        cost = self.problem.cost
        cost.nan_gradients = cost.nan_gradients + broken
        cost.count(gradient=len(batch.ids) * len(self.problem.networks))
        return gradient.to(delta.device), losses, margins

    def _gradient(self, delta: Tensor, ids: Tensor, weights: Tensor, feature_weight: Tensor) -> tuple[Tensor, ...]:
        """The gradient, how many images' were not finite, and each one's loss, margin and gain in log energy."""
        samples, problem, goal = self.samples, self.problem, self.problem.goal
        pixels, leaf = samples.pixels(ids), delta.detach().requires_grad_()
        clean = samples.outputs[:, ids] if goal.targeted and self.share == 1 else samples.clean(ids)

        @torch.enable_grad()
        def run(model: int, rows: slice) -> tuple[Tensor, ...]:
            images = problem.threat.apply(batching.to_float(pixels[rows]), leaf)
            broken: list[Tensor] = []
            images.register_hook(partial(_made_finite, broken))
            both = samples.outputs_and_energy(problem.networks[model], images)
            outputs, gains = both[:, :-1], both[:, -1] - samples.log_energies[model, ids[rows]]
            if self.share < 1:  # a patch soon wins on a crop, and would stop short of what outweighs a whole image
                outputs = clean[model, rows].lerp(outputs, self.share)
            losses = goal.loss(self.loss, outputs, clean[model, rows])
            if self.margin_share and self.loss != "margin":
                losses = losses.lerp(goal.loss("margin", outputs, clean[model, rows]), self.margin_share)
            (gradient,) = torch.autograd.grad(((losses - feature_weight * gains) * weights[rows]).sum(), leaf)
            problem.cost.on_work()
            margins = goal.margins(outputs.detach(), clean[model, rows])
            return gradient, broken[0], losses.detach().nan_to_num(0, 0, 0), margins, gains.detach()

        def of_model(model: int) -> tuple[Tensor, ...]:
            gradients, broken, *measures = zip(*self.chunks.map(partial(run, model), len(ids)), strict=True)
            return torch.stack(gradients).sum(0), torch.stack(broken).sum(), *map(torch.cat, measures)

        results = [of_model(model) for model in range(len(clean))]
        gradient, _, *measures = results[0]
        if len(results) > 1:  # equal say for each model, whatever the size of its gradients
            gradient = torch.stack([g / g.abs().mean().clamp_min(1e-37) for g, *_ in results]).sum(0)
        return gradient, torch.stack([broken for _, broken, *_ in results]).sum(), *measures


def _made_finite(broken: list[Tensor], gradients: Tensor) -> Tensor:
    """Before the images' gradients are summed, where one NaN would take all the others with it."""
    broken.append(gradients.sum((1, 2, 3)).isfinite().logical_not().sum())
    return gradients.nan_to_num(0, 0, 0)
