"""The gradient of a batch's loss with respect to δ, accumulated over chunks and models."""

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.core import passes
from uapforge.core.constraint import spread
from uapforge.core.graphs import Graphed
from uapforge.core.losses import Goal, Loss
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

    def gradient(self, delta: Tensor, batch: Batch, softness: float) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient on δ's device, then each view's loss and margin under the first model."""
        inputs = (delta.to(batch.ids.device), batch.ids, batch.weights, batch.weights.new_full((), softness))
        jitter = batch.number if self.augment and batch.number % 2 == 0 else None
        if self.graph and jitter is None:
            gradient, losses, margins = self.graph(self._gradient, *inputs)
        else:
            gradient, losses, margins = self._gradient(*inputs, jitter=jitter)
        self.task.meter.count(gradient=len(batch.ids) * len(self.task.networks))
        return gradient.to(delta.device), losses, margins

    def _gradient(
        self, delta: Tensor, ids: Tensor, weights: Tensor, softness: Tensor, jitter: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        pixels, goal = self.views.pixels(ids), replace(self.task.goal, softness=softness)
        # Toward a target no loss reads the clean logits, so they need not be computed.
        clean = self.views.clean(ids) if goal.target is None else self.views.logits[:, ids]
        leaf = delta.detach().requires_grad_()
        results = [self._of_model(m, leaf, pixels, clean[m], weights, goal, jitter) for m in range(len(clean))]
        gradient, losses, margins = results[0]
        if len(results) > 1:  # equal say for each model, whatever the size of its gradients
            gradient = torch.stack([g / g.abs().mean().clamp_min(1e-37) for g, _, _ in results]).sum(0)
        return gradient, losses, margins

    def _of_model(
        self, model: int, leaf: Tensor, pixels: Tensor, clean: Tensor, weights: Tensor, goal: Goal, jitter: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        @torch.enable_grad()
        def run(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            images = passes.perturbed(passes.unit(pixels[rows]), spread(leaf, *self.views.size))
            logits = self.task.networks[model](images if jitter is None else _jittered(images, jitter))
            losses = self.loss(logits, clean[rows], goal)
            (gradient,) = torch.autograd.grad((losses * weights[rows]).sum(), leaf)
            self.task.meter.on_work()
            return gradient.nan_to_num(0, 0, 0), losses.detach(), goal.margins(logits.detach(), clean[rows])

        gradients, losses, margins = zip(*self.chunks.map(run, len(pixels)), strict=True)
        return torch.stack(gradients).sum(0), torch.cat(losses).nan_to_num(0, 0, 0), torch.cat(margins)


def _jittered(images: Tensor, seed: int) -> Tensor:
    """Rescaled and shifted, so that δ cannot lean on one network's grid of strides."""
    chance = random.Random(seed)
    scale = 1.25 ** chance.uniform(-1, 1)
    affine = images.new_tensor([[scale, 0, chance.uniform(-0.1, 0.1)], [0, scale, chance.uniform(-0.1, 0.1)]])
    grid = functional.affine_grid(affine.expand(len(images), 2, 3), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
