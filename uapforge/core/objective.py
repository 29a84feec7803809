"""The gradient of a batch's loss with respect to δ, accumulated over chunks and models."""

import random
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.core import passes
from uapforge.core.constraint import spread
from uapforge.core.graphs import Graphed
from uapforge.core.losses import Loss
from uapforge.core.views import Views


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    weights: Tensor
    """Of each view's loss."""
    number: int


class Objective:
    def __init__(self, views: Views, loss: Loss, micro_batch: int | None, augment: bool) -> None:
        self.views, self.loss, self.task, self.augment = views, loss, views.task, augment
        self.chunks = passes.Chunks(micro_batch or passes.chunk_size(views.size, views.all.is_cuda))
        self.graph = Graphed() if views.all.is_cuda else None

    def gradient(self, delta: Tensor, batch: Batch, softness: float, swell: Tensor) -> tuple[Tensor, ...]:
        """The gradient on δ's device; then, under the first model, each view's loss, margin and gain in log energy."""
        inputs = (delta.to(batch.ids.device), batch.ids, batch.weights, batch.weights.new_full((), softness), swell)
        jitter = batch.number if self.augment and batch.number % 2 == 0 else None
        if self.graph and jitter is None:
            gradient, broken, *measures = self.graph(self._gradient, *inputs)
        else:
            gradient, broken, *measures = self._gradient(*inputs, jitter=jitter)
        self.task.meter.nan_gradients = self.task.meter.nan_gradients + broken
        self.task.meter.count(gradient=len(batch.ids) * len(self.task.networks))
        return gradient.to(delta.device), *measures

    def _gradient(
        self, delta: Tensor, ids: Tensor, weights: Tensor, softness: Tensor, swell: Tensor, jitter: int | None = None
    ) -> tuple[Tensor, ...]:
        pixels, goal = self.views.pixels(ids), replace(self.task.goal, softness=softness)
        # Toward a target no loss reads the clean logits, so they need not be computed.
        clean = self.views.clean(ids) if goal.target is None else self.views.logits[:, ids]
        leaf = delta.detach().requires_grad_()

        @torch.enable_grad()
        def run(model: int, rows: slice) -> tuple[Tensor, ...]:
            images = passes.perturbed(passes.unit(pixels[rows]), spread(leaf, *self.views.size))
            images = images if jitter is None else _jittered(images, jitter)
            broken: list[Tensor] = []
            images.register_hook(partial(_made_finite, broken))
            both = self.views.outputs(self.task.networks[model], images)
            logits, growth = both[:, :-1], both[:, -1] - self.views.log_energies[model, ids[rows]]
            losses = self.loss(logits, clean[model, rows], goal)
            (gradient,) = torch.autograd.grad(((losses - swell * growth) * weights[rows]).sum(), leaf)
            self.task.meter.on_work()
            margins = goal.margins(logits.detach(), clean[model, rows])
            return gradient, broken[0], losses.detach().nan_to_num(0, 0, 0), margins, growth.detach()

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


def _jittered(images: Tensor, seed: int) -> Tensor:
    """Rescaled and shifted, so that δ cannot lean on one network's grid of strides."""
    chance = random.Random(seed)
    scale = 1.25 ** chance.uniform(-1, 1)
    affine = images.new_tensor([[scale, 0, chance.uniform(-0.1, 0.1)], [0, scale, chance.uniform(-0.1, 0.1)]])
    grid = functional.affine_grid(affine.expand(len(images), 2, 3), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
