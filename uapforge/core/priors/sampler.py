"""Draws batches by a prior, with the options that every prior shares."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uapforge.core.priors import scores
from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.priors.prior import make_prior
from uapforge.core.snapshots import Stateful
from uapforge.errors import SetupError
from uapforge.schemas.options import Prior


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    """Of samples in the fitting set."""
    weights: Tensor
    """Of each sample's loss."""


def weights_of(prior_scores: Tensor, eligible: Tensor, topk_ratio: float, cap: float) -> Tensor:
    """Scores as weights that sum to 1: only the top share of `eligible`, and none above `cap` × their mean."""
    kept, order = prior_scores[eligible].nan_to_num(0, 0, 0).sort(descending=True, stable=True)
    count = max(1, math.ceil(topk_ratio * len(eligible)))
    kept = (kept[:count] / kept[0].clamp_min(1e-37)).double() + 1e-12
    # Cutting the top lowers the mean too. With the best j cut to a level c, c = cap × (j c + rest) / count.
    room = count / cap - torch.arange(count, device=kept.device)
    levels = torch.where(room > 0, kept.flip(0).cumsum(0).flip(0) / room, torch.inf)
    kept = kept.minimum(levels.min())
    return torch.zeros_like(prior_scores).index_put_((eligible[order[:count]],), (kept / kept.sum()).float())


def balanced_subset(classes: Tensor, entropies: Tensor, size: int) -> Tensor:
    """Takes from each class in turn, starting with the samples nearest the median entropy."""
    ranks = entropies.argsort(stable=True).argsort()
    by_preference = (ranks - len(ranks) // 2).abs().argsort(stable=True)
    classes, by_class = classes[by_preference].sort(stable=True)
    turns = torch.arange(len(classes), device=classes.device) - torch.searchsorted(classes, classes)
    return by_preference[by_class[(turns * len(classes) + by_class).argsort()[:size]]]


class Sampler(Stateful):
    STATE = ("samples", "prior", "generator", "eligible", "weights", "queue", "draws", "steps")

    def __init__(self, samples: FittingSet, options: Prior, seed: int, replacement: bool) -> None:
        """Without `replacement`, uniform draws go through all samples before any comes again."""
        self.samples, self.options, self.replacement = samples, options, replacement
        self.generator = torch.Generator(samples.ids.device).manual_seed(seed)
        self.prior = make_prior(options, samples, self.generator)
        self.eligible = self.queue = samples.ids  # the images are in random order already
        self.weights = torch.ones_like(self.prior.scores)
        self.draws = torch.zeros_like(self.weights)
        """The weight that each sample has had in the steps so far."""
        self.steps = 0

    def draw(self, size: int, delta: Tensor) -> Batch:
        """δ is only for a prior that is refreshed."""
        self._update(delta)
        self.steps += 1
        uniform = self.options.type == "uniform"
        if uniform or self.options.weighting == "gradient":
            ids = self._evenly(size, self.eligible if uniform else self._kept())
            weights = self.weights[ids] / self.weights[ids].mean()
        else:
            repeats = self.replacement or size > self._kept_count() // 2
            ids = torch.multinomial(self.weights, size, repeats, generator=self.generator)
            weights = torch.ones_like(self.weights[:1]).expand(size)
        self.draws.index_add_(0, ids, weights)
        return Batch(ids, weights)

    def observe(self, batch: Batch, margins: Tensor) -> None:
        self.prior.observe(batch.ids, margins)

    def _update(self, delta: Tensor) -> None:
        options = self.options
        if self.steps == 0:
            if options.subset:
                classes, entropies = self.samples.outputs_under(None).argmax(1), scores.entropy(self.samples, None)
                self.eligible = self.queue = balanced_subset(classes, entropies, options.subset)
            if (goal := self.samples.problem.goal).skips_uncounted:
                self.eligible = self.queue = self.eligible[goal.counted(self.samples.outputs_under(None))]
                if not len(self.eligible):
                    raise SetupError("every fitting image meets the target even without δ; give images that do not")
            self.prior.start()
        elif options.refresh_every and self.steps % options.refresh_every == 0:
            self.prior.refresh(delta.to(self.weights.device))
        elif not self.prior.learns:
            return
        share = 1 if options.type == "uniform" else options.topk_ratio
        self.weights = weights_of(self.prior.scores, self.eligible, share, options.weight_cap)

    def _kept_count(self) -> int:
        return max(1, math.ceil(self.options.topk_ratio * len(self.eligible)))

    def _kept(self) -> Tensor:
        return self.weights.topk(self._kept_count()).indices

    def _evenly(self, size: int, among: Tensor) -> Tensor:
        if self.replacement or self.options.type != "uniform":
            return among[torch.randint(len(among), (size,), generator=self.generator, device=among.device)]
        while len(self.queue) < size:
            order = torch.randperm(len(among), generator=self.generator, device=among.device)
            self.queue = torch.cat([self.queue, among[order]])
        ids, self.queue = self.queue[:size], self.queue[size:]
        return ids
